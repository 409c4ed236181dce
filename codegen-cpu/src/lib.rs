//! The CPU's scheduling rules, and Rust for each kernel description.
//!
//! A kernel becomes a function that hands its sizes to a driver in the runtime's `embed::cpu`, and
//! a [`body`], which the driver calls for each tile. Bodies are lowered to the loop form, in loops that
//! the compiler vectorises, and [printed](print).

mod blocks;
mod body;
mod checks;
mod direct;
mod dots;
mod driver;
mod gather;
mod lanes;
mod names;
mod packing;
mod passes;
mod print;
mod runs;
mod scan;
mod scatter;
mod target;

use tensorweld_ir::Module;
use tensorweld_ir::loops::Text;
use tensorweld_ir::plan::{Plan, Wave};
use tensorweld_ir::rewrite::{Rules, choose};
use tensorweld_ir::schedule::schedule;

use packing::{Variant, distinct_and_used, pack_constants};
use print::Printer;
pub use target::Cpu;

/// A module's code for the CPU.
pub struct Compiled {
    pub plan: Plan<Wave>,
    /// Items that define `KERNELS`, for a module that has imported the runtime's `embed::cpu::*`.
    pub source: String,
}

pub fn compile(module: &Module) -> Compiled {
    let (mut variants, plan) =
        pack_constants(&module.schema, schedule(&choose(module, &Cpu, &Rules::ALL), &Cpu));
    let plan = checks::absorb(&mut variants, plan);
    let (variants, plan) = distinct_and_used(&variants, plan);
    let mut text = Text::new(4, 0);
    text.line("pub use self::kernels::KERNELS;");
    text.line(
        "#[allow(unused, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]",
    );
    text.braces("mod kernels", |text| {
        text.line("use super::*;\npub static KERNELS: &[Kernel] = &[");
        for (number, Variant { kernel, .. }) in variants.iter().enumerate() {
            text.line(format_args!(
                "    Kernel {{ name: {:?}, run: kernel_{number} }},",
                kernel.name
            ));
        }
        text.line("];");
        for (number, variant) in variants.iter().enumerate() {
            text.line(format_args!("\n// {}", variant.kernel.name.escape_default()));
            driver::write(text, Printer(&module.schema), variant, number);
        }
    });
    Compiled { plan, source: text.finish() }
}
