//! Timing for a row kernel whose values use neighbouring rows'.
//!
//! A team walks its rows in steps. At step `s` it computes a value for row `s - lag`, and keeps
//! as many of the value's earlier rows as later values still need.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, Scalar, ValueId};

#[derive(Default)]
pub struct Timing {
    /// For each value. The others are empty too if the kernel shifts nothing.
    pub lags: Vec<i64>,
    pub depths: Vec<i64>,
    /// How many steps before its first row a team starts, and how many after its last it ends.
    pub lead: i64,
    pub trail: i64,
}

impl Timing {
    pub fn of(kernel: &Kernel) -> Timing {
        if !kernel.slides() {
            return Timing::default();
        }
        let by_row = kernel.varies_with(Var::Row);
        let count = kernel.body.len();
        // Each operand that changes from row to row, and how many rows on it is wanted.
        let operands = |id: usize| {
            let own = &kernel.body[id].op;
            let rows = if let Scalar::Shifted(_, rows) = own { *rows } else { 0 };
            let varying = own.operands().into_iter().filter(|&operand| by_row[operand as usize]);
            varying.map(move |operand| (operand as usize, rows))
        };
        let mut earliest = vec![0; count];
        for id in 0..count {
            earliest[id] =
                operands(id).map(|(operand, rows)| earliest[operand] + rows).max().unwrap_or(0);
        }
        // Stores happen as soon as they can, and all else as late, so that little is kept.
        let mut latest: Vec<Option<i64>> = vec![None; count];
        for store in &kernel.stores {
            let id = store.value() as usize;
            latest[id] = Some(earliest[id]);
        }
        for id in (0..count).rev() {
            let lag = *latest[id].get_or_insert(earliest[id]);
            for (operand, rows) in operands(id) {
                latest[operand] =
                    Some(latest[operand].map_or(lag - rows, |own| own.min(lag - rows)));
            }
        }
        let lags: Vec<i64> = latest.into_iter().flatten().collect();

        let (mut depths, mut warm_up) = (vec![0; count], vec![0; count]);
        for id in 0..count {
            for (operand, rows) in operands(id) {
                warm_up[id] = warm_up[id].max(lags[id] - rows - lags[operand] + warm_up[operand]);
                let (source, lag) = source(kernel, operand as ValueId, lags[id] - rows);
                depths[source as usize] = depths[source as usize].max(lag - lags[source as usize]);
            }
        }
        let stored = || kernel.stores.iter().map(|store| store.value() as usize);
        let lead = stored().map(|id| warm_up[id] - lags[id]).max().unwrap_or(0);
        let trail = stored().map(|id| lags[id]).max().unwrap_or(0);
        Timing { lags, depths, lead, trail }
    }

    pub fn lag(&self, id: ValueId) -> i64 {
        self.lags.get(id as usize).copied().unwrap_or(0)
    }
}

/// The value that `id` at this lag stands for, and the lag at which it does.
pub fn source(kernel: &Kernel, mut id: ValueId, mut lag: i64) -> (ValueId, i64) {
    while let Scalar::Shifted(operand, rows) = kernel.body[id as usize].op {
        (id, lag) = (operand, lag - rows);
    }
    (id, lag)
}
