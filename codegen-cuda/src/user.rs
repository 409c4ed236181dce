//! The kernels that a model supplies itself, each in a translation unit of its own.

use tensorweld_ir::DType;
use tensorweld_ir::graph::OpaqueKernel;
use tensorweld_ir::kernel::Kernel;

use crate::piece::{Family, Field, Geometry, Piece};

pub fn piece(
    kernel: &Kernel,
    own: &OpaqueKernel,
    arguments: &[usize],
    code: &str,
    threads: u32,
) -> Piece {
    let buffers = arguments.iter().copied().map(Field::Buffer);
    let fields = buffers.chain(own.sizes[1..].iter().copied().map(Field::Size));
    let geometry =
        Geometry { threads: threads.into(), is_sociable: false, ..Geometry::light(own.sizes[0]) };
    let source = format!("{code}\n{}", entry(own, &kernel.name, threads));
    Piece::new(kernel, Family::Foreign, source, geometry, fields.collect())
}

fn entry(kernel: &OpaqueKernel, function: &str, threads: u32) -> String {
    let inputs = kernel.inputs.iter().map(|&dtype| format!("const {}*", element(dtype)));
    let results = kernel.results.iter().map(|&dtype| format!("{}*", element(dtype)));
    let types = inputs.chain(results).chain(kernel.sizes[1..].iter().map(|_| "long long".into()));
    let (fields, uses): (String, Vec<String>) =
        (0..).zip(types).map(|(at, own)| (format!(" {own} a{at};"), format!("args.a{at}"))).unzip();
    format!(
        "struct {function}_args {{{fields} }};\n\
         extern \"C\" __global__ void __launch_bounds__({threads}) \
         {function}(const __grid_constant__ {function}_args args) {{\n  run({});\n}}\n",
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
