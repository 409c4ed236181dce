//! The CPU's scheduling rules, and Rust for each kernel description.
//!
//! A kernel becomes a function that hands its sizes to a driver in the runtime's `embed::cpu`, and
//! a body, which the driver calls for each tile. Bodies are loops that the compiler vectorises.

mod body;
mod direct;
mod dots;
mod driver;
mod gather;
mod lanes;
mod packing;
mod scalar;
mod target;
mod text;

use tensorweld_ir::Module;
use tensorweld_ir::plan::{Plan, Wave};
use tensorweld_ir::schedule::schedule;

use packing::{Variant, pack_constants};
pub use target::Cpu;
use text::{Text, block, emit};

/// A module's code for the CPU.
pub struct Compiled {
    pub plan: Plan<Wave>,
    /// Items that define `KERNELS`, for a module that has imported the runtime's `embed::cpu::*`.
    pub source: String,
}

pub fn compile(module: &Module) -> Compiled {
    let (variants, plan) = pack_constants(&module.schema, schedule(module, &Cpu));
    let mut text = Text::default();
    emit!(text, "pub use self::kernels::KERNELS;");
    emit!(
        text,
        "#[allow(unused, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]"
    );
    block!(text, "mod kernels" => {
        emit!(text, "use super::*;");
        emit!(text, "pub static KERNELS: &[Kernel] = &[");
        for (number, Variant { kernel, .. }) in variants.iter().enumerate() {
            emit!(text, "    Kernel {{ name: {:?}, run: kernel_{number} }},", kernel.name);
        }
        emit!(text, "];");
        for (number, variant) in variants.iter().enumerate() {
            emit!(text, "\n// {}", variant.kernel.name.escape_default());
            driver::write(&mut text, &module.schema, variant, number);
        }
    });
    Compiled { plan, source: text.finish() }
}
