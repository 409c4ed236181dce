//! The kernels that a model supplies itself, each in a translation unit of its own.

use tensorweld_ir::graph::UserKernel;
use tensorweld_ir::plan::{Argument, Cost, Exchange, Launch};
use tensorweld_ir::{DType, Expr};

use crate::Compiled;

/// Launches each such kernel in place of its fallback.
pub fn with_kernels(Compiled { plan, mut units, choices, products }: Compiled) -> Compiled {
    const FUNCTION: &str = "user_kernel";
    let plan = plan.map_stretches(|launches, repeat| {
        let Some((kernel, buffers)) = repeat.and_then(|repeat| repeat.replacement.as_ref()) else {
            return launches;
        };
        let source = source(kernel, FUNCTION);
        let unit = units.iter().position(|known| *known == source).unwrap_or_else(|| {
            units.push(source);
            units.len() - 1
        });
        let pointers = buffers.iter().copied().map(Argument::Pointer);
        let mut cost = Cost::NONE;
        launches.iter().for_each(|launch| cost.join(&launch.cost, 1));
        cost.sites.truncate(1);
        cost.written.retain(|region| buffers.contains(&region.location));
        vec![Launch {
            unit,
            function: FUNCTION.into(),
            blocks: kernel.blocks,
            threads: kernel.threads,
            shared_bytes: 0,
            cluster: 1,
            exchange: Exchange::None,
            dependent: false,
            arguments: pointers
                .chain(kernel.sizes.iter().copied().map(Argument::Integer))
                .collect(),
            cost: Cost { bytes: Expr::ZERO, flops: Expr::ZERO, ..cost },
        }]
    });
    Compiled { plan, units, choices, products }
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
