//! The GPU that code is generated for.

use tensorweld_ir::target::{Device, Rates};

use crate::table::{self, Choice};
use crate::tuning::Tuning;

/// A family of GPUs that run the same source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Tier {
    /// `mma.sync` and `cp.async`: sm_80 and later.
    #[default]
    Portable,
    /// `wgmma`, the tensor memory accelerator and dependent launch.
    Sm90a,
}

/// An H100 SXM. Any other card runs the same code, and gets the same bits.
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
}

impl<'t> Gpu<'t> {
    pub fn new(tier: Tier, tuning: &'t Tuning) -> Gpu<'t> {
        let device = match tier {
            Tier::Sm90a => H100,
            // What every GPU of the tier lets a block have.
            Tier::Portable => Device { shared_bytes: 99 << 10, ..H100 },
        };
        let overwrites_operands = tuning.constant("overwrites", 1) == 1;
        Gpu { tier, device: Device { overwrites_operands, ..device }, tuning }
    }

    pub fn is_hopper(self) -> bool {
        self.tier == Tier::Sm90a
    }

    pub fn processors(self) -> i64 {
        self.device.processors
    }

    /// The first measured choice that is `wanted`.
    pub fn measured(self, wanted: impl Fn(&Choice) -> bool) -> Option<Choice> {
        let tried = self.tuning.table.iter().copied().find(&wanted);
        tried.or_else(|| table::find(wanted).filter(|_| self.tuning.constant("table", 1) == 1))
    }
}
