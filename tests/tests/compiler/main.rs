//! The compiler as a whole, on graphs that are recorded as the tests run. None of it needs a device.

mod attention;
mod convolutions;
mod derived;
mod experts;
mod growth;
mod imports;
mod networks;
mod rules;
mod size_classes;
mod skeletons;
mod sparse;
mod stages;

use tensorweld_codegen_cuda::Tier;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Precision, Tensor};
use tensorweld_tests::{Cases, Inputs};

/// A module with one entry point.
fn module<const N: usize>(
    precision: Precision,
    entry: impl FnOnce(&mut Inputs) -> [Tensor; N],
) -> Module {
    let mut cases = Cases::new(precision);
    cases.add("run", entry);
    cases.module()
}

/// Compiles for every target, with the verifiers on, and gives the length of all the source.
fn compile_everywhere(module: &Module) -> usize {
    let module = rewrite(module);
    let cuda = [Tier::Portable, Tier::Sm90a]
        .map(|tier| tensorweld_codegen_cuda::compile(&module, tier).units.concat());
    tensorweld_codegen_cpu::compile(&module).source.len() + cuda.concat().len()
}
