//! What a code generator may assume of a kernel.

use super::{Access, Kernel, Scalar, Skeleton, Store, Value};
use crate::verify::{Verdict, ensure};
use crate::{Atom, DType, Var};

impl Kernel {
    pub fn verify(&self) -> Verdict {
        self.verify_values(&self.body)?;
        match &self.skeleton {
            Skeleton::Scatter(scatter) => self.verify_values(&scatter.source)?,
            Skeleton::Window(window) => self.verify_values(&window.term)?,
            Skeleton::Scan(scan) => self.verify_values(&scan.step.values)?,
            _ => self.unpacker().map_or(Ok(()), |unpacker| unpacker.verify())?,
        }
        self.modifiers().iter().try_for_each(|(_, map)| self.verify_values(&map.body))?;
        let (by_row, by_col) = (self.varies_with(Var::Row), self.varies_with(Var::Col));
        for (id, value) in self.body.iter().enumerate() {
            let is_offered = match (&value.op, &self.skeleton) {
                (Scalar::RowReduce(..), Skeleton::Matvec { .. }) => !by_row[id],
                (Scalar::Dot { vector, .. }, Skeleton::Matvec { .. }) => !by_row[*vector as usize],
                (Scalar::RowReduce(..) | Scalar::Shifted(..), Skeleton::Row { .. }) => true,
                (Scalar::Accumulator(number), Skeleton::Scan(scan)) => {
                    *number < scan.step.results.len()
                }
                (Scalar::Accumulator(_), own) => {
                    matches!(own, Skeleton::Matmul(_) | Skeleton::Scatter(_) | Skeleton::Window(_))
                }
                (Scalar::Shifted(..) | Scalar::Argument(_), _) => false,
                (op, _) => !op.is_reduction(),
            };
            ensure!(is_offered, "v{id} is `{}`, which the skeleton does not offer", value.op);
        }
        let is_matvec = matches!(self.skeleton, Skeleton::Matvec { .. });
        let mut is_known = true;
        for e in self.expressions() {
            e.for_each_leaf(&mut |atom| {
                is_known &= match atom {
                    Atom::Var(Var::Batch, _) => is_matvec,
                    Atom::Var(var, _) => matches!(var, Var::Row | Var::Col | Var::Value(_)),
                    _ => true,
                }
            });
            ensure!(is_known, "`{e}` has a variable that the kernel does not");
        }
        for store in &self.stores {
            let value = store.value();
            ensure!(self.ids().contains(&value), "there is no v{value} to store");
            if let Some(buffer) = store.buffer() {
                let fits = self.bindings.get(buffer).is_some_and(|binding| {
                    binding.access != Access::Read && binding.dtype == self.dtype(value)
                });
                ensure!(fits, "v{value} cannot be stored to b{buffer}");
            }
            let is_offered = match store {
                Store::Point { .. } => !is_matvec,
                Store::Row { .. } if let Skeleton::Scan(scan) = &self.skeleton => {
                    matches!(*self.op(value), Scalar::Accumulator(own) if own < scan.first.len())
                }
                Store::Row { .. } => {
                    (is_matvec || matches!(self.skeleton, Skeleton::Row { .. }))
                        && !by_col[value as usize]
                }
                Store::ColumnSum { .. } => {
                    matches!(self.skeleton, Skeleton::Row { across: false } | Skeleton::Matmul(_))
                }
                Store::Check { .. } => self.skeleton == Skeleton::Map,
            };
            ensure!(is_offered, "the skeleton cannot make the store of v{value}");
        }
        Ok(())
    }

    fn verify_values(&self, values: &[Value]) -> Verdict {
        for (id, Value { op, dtype }) in values.iter().enumerate() {
            let operands = op.operands();
            ensure!(operands.iter().all(|&v| (v as usize) < id), "v{id} comes before an operand");
            let types: Vec<DType> = operands.iter().map(|&v| values[v as usize].dtype).collect();
            let is_typed = match op {
                Scalar::Load { buffer, .. } => {
                    self.bindings.get(*buffer).is_some_and(|binding| binding.dtype == *dtype)
                }
                Scalar::Binary(op, ..) if op.is_comparison() => {
                    types[0] == types[1] && *dtype == DType::Bool
                }
                Scalar::Unary(..)
                | Scalar::Binary(..)
                | Scalar::MulAdd(..)
                | Scalar::RowReduce(..) => types.iter().all(|own| own == dtype),
                Scalar::Select(..) => types == [DType::Bool, *dtype, *dtype],
                Scalar::Field { .. } => types[0] == DType::U8 && *dtype == DType::F32,
                _ => true,
            };
            ensure!(is_typed, "v{id} is {dtype}, but is `{op}` of {types:?}");
        }
        Ok(())
    }
}
