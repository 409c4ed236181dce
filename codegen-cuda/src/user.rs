//! The kernels that a model supplies itself, each in a translation unit of its own.

use tensorweld_ir::DType;
use tensorweld_ir::graph::UserKernel;
use tensorweld_ir::kernel::Kernel;

use crate::piece::{Family, Field, Geometry, Piece};

pub fn piece(kernel: &Kernel, own: &UserKernel, arguments: &[usize]) -> Piece {
    let fields = arguments
        .iter()
        .copied()
        .map(Field::Buffer)
        .chain(own.sizes.iter().copied().map(Field::Size));
    let geometry =
        Geometry { threads: own.threads.into(), is_sociable: false, ..Geometry::light(own.blocks) };
    Piece::new(kernel, Family::Foreign, source(own, &kernel.name), geometry, fields.collect())
}

fn source(kernel: &UserKernel, function: &str) -> String {
    let inputs = kernel.inputs.iter().map(|&dtype| format!("const {}*", element(dtype)));
    let results = kernel.results.iter().map(|&dtype| format!("{}*", element(dtype)));
    let types = inputs.chain(results).chain(kernel.sizes.iter().map(|_| "long long".into()));
    let (fields, uses): (String, Vec<String>) =
        (0..).zip(types).map(|(at, own)| (format!(" {own} a{at};"), format!("args.a{at}"))).unzip();
    format!(
        "{}\nstruct {function}_args {{{fields} }};\n\
         extern \"C\" __global__ void __launch_bounds__({}) \
         {function}(const __grid_constant__ {function}_args args) {{\n  run({});\n}}\n",
        kernel.source,
        kernel.threads,
        uses.join(", ")
    )
}

fn element(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::BF16 | DType::F16 => "unsigned short",
        DType::I64 => "long long",
        DType::I32 => "int",
        DType::I8 => "signed char",
        _ => "unsigned char",
    }
}
