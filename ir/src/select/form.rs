//! A routine with the kernels and the tables that it names.

use std::fmt;
use std::sync::Arc;

use crate::Literal;
use crate::kernel::{Access, Kernel};
use crate::plan::{Location, Routine, Wave};
use crate::verify::{Verdict, ensure};

#[derive(Clone, Debug)]
pub struct Selected {
    pub kernels: Vec<Kernel>,
    pub tables: Vec<Arc<[Literal]>>,
    pub routine: Routine<Wave>,
}

impl Selected {
    pub fn verify(&self) -> Verdict {
        let Routine { steps, arena_bytes, reads, writes, .. } = &self.routine;
        for (place, call) in steps
            .iter()
            .enumerate()
            .flat_map(|(place, wave)| wave.iter().map(move |call| (place, call)))
        {
            for (location, binding) in call.buffers.iter().zip(&self.kernels[call.kernel].bindings)
            {
                let is_declared = match location {
                    Location::State(state) => {
                        writes.binary_search(state).is_ok()
                            || (binding.access == Access::Read
                                && reads.binary_search(state).is_ok())
                    }
                    Location::Table(table) => *table < self.tables.len(),
                    _ => true,
                };
                ensure!(
                    is_declared,
                    "wave {place} uses {location}, which the routine does not declare"
                );
            }
            for region in &call.cost.written {
                let Location::Arena(offset) = region.location else { continue };
                ensure!(
                    (offset + region.bytes).at_own_bounds() <= arena_bytes.at_own_bounds(),
                    "wave {place} writes beyond the arena"
                );
            }
        }
        Ok(())
    }
}

impl fmt::Display for Selected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "arena of {} bytes", self.routine.arena_bytes)?;
        for (place, wave) in self.routine.steps.iter().enumerate() {
            for call in wave {
                let buffers = Vec::from_iter(call.buffers.iter().map(Location::to_string));
                writeln!(
                    f,
                    "wave {place}: {}({})",
                    self.kernels[call.kernel].name,
                    buffers.join(", ")
                )?;
            }
        }
        Ok(())
    }
}
