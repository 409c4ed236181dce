//! The GPU that code is generated for.

use tensorweld_ir::target::{Device, Rates};
use tensorweld_ir::{Expr, Var};

use crate::table::{self, Choice};
use crate::tier::Tier;
use crate::tuning::Tuning;

/// An H100 SXM, which choices are made for unless a model is tuned. Any other card runs the same code
/// on however many multiprocessors it has, and gets the same bits.
const H100: Device = Device {
    processors: 132,
    shared_bytes: 227 << 10,
    bandwidth: 3e6,
    sector_bytes: 32,
    rates: Rates { scalar: 24e6, f32: 60e6, tf32: 400e6, half: 800e6 },
    largest_tile: 128 * 256,
    launch: (4 << 20) as f64 / 3e6,
    alignment: Some(16),
    overwrites_operands: true,
};

#[derive(Clone, Copy)]
pub struct Gpu<'t> {
    pub tier: Tier,
    pub device: Device,
    pub tuning: &'t Tuning,
    /// The work is a loop's body, which finds its operands in L2.
    pub(crate) repeats: bool,
}

impl<'t> Gpu<'t> {
    pub fn new(tier: Tier, tuning: &'t Tuning) -> Gpu<'t> {
        let device = match tier {
            Tier::Sm90a => H100,
            // What every GPU of the tier lets a block have.
            Tier::Portable => Device { shared_bytes: 99 << 10, ..H100 },
        };
        let overwrites_operands = tuning.constant("overwrites", 1) == 1;
        let processors = tuning.table.processors.get(&tier).copied().unwrap_or(device.processors);
        Gpu {
            tier,
            device: Device { processors, overwrites_operands, ..device },
            tuning,
            repeats: false,
        }
    }

    pub fn is_hopper(self) -> bool {
        self.tier == Tier::Sm90a
    }

    pub fn processors(self) -> i64 {
        self.device.processors
    }

    /// The first measured choice that is `wanted`.
    pub fn measured(self, wanted: impl Fn(&Choice) -> bool) -> Option<Choice> {
        let built_in = Some(table::built_in()).filter(|table| {
            table.processors.get(&self.tier) == Some(&self.processors())
                && self.tuning.constant("table", 1) == 1
        });
        let all = [&self.tuning.table].into_iter().chain(built_in).flat_map(|table| &table.choices);
        all.copied().find(|choice| choice.key.tier == self.tier && wanted(choice))
    }
}

/// The multiprocessors of the card that the model is loaded on.
pub fn processors_found() -> Expr {
    Expr::var(Var::Processors, (table::MOST_PROCESSORS + 1).into())
}
