//! The skeletons of scatters and of the sparse operations.

use tensorweld_ir::interpret::{Elements, sparse_row};
use tensorweld_ir::kernel::{Scatter, SparseCall};
use tensorweld_ir::{DType, Literal, ReduceOp};

use super::kernel::{Launch, Row};

impl Launch<'_> {
    pub(super) fn scatter(&mut self, scatter: &Scatter, row: i64, col: i64) -> f64 {
        let [slots, count] = [scatter.shape.slots, scatter.shape.count].map(|e| self.sizes.eval(e));
        let (batch, slot) = (row / slots, row % slots);
        let rows = match &scatter.starts {
            Some(starts) => {
                let mut start = |slot: i64| self.element(starts, batch, &[slot]).as_i64();
                start(slot)..start(slot + 1)
            }
            None => 0..count,
        };
        let mut total = f64::from(scatter.op.identity(DType::F32).as_f32());
        for index in rows {
            if self.element(&scatter.index, batch, &[index]).as_i64() != slot {
                assert!(scatter.starts.is_none(), "row {index} is in another's segment");
                continue;
            }
            let values = self.point(&scatter.source, Row { index, batch, ..Row::default() }, col);
            let value = f64::from(values[values.len() - 1].as_f32());
            if scatter.op == ReduceOp::Sum {
                total += value;
            } else if value > total || value.is_nan() {
                total = value;
            }
        }
        total
    }

    /// Hands each row to the reference interpreter.
    pub(super) fn sparse(&mut self, SparseCall { shape, operands, result, .. }: &SparseCall) {
        let count = self.sizes.eval(shape.count);
        for row in 0..self.sizes.eval(shape.rows) {
            let rows = Vec::from_iter(operands.iter().enumerate().map(|(number, &buffer)| {
                let (length, anyone) = (self.sizes.eval(shape.columns(number)), self.anyone());
                let load = |at| self.memory.load(self.pointers[buffer], row * length + at, anyone);
                Elements::from_iter((0..length).map(load))
            }));
            let rows: Vec<&[Literal]> = rows.iter().map(Vec::as_slice).collect();
            for (at, element) in (row * count..).zip(sparse_row(shape.op, &rows, count as usize)) {
                self.store(*result, at, element, (self.number, -2, -2));
            }
        }
    }
}
