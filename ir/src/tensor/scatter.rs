//! Writing and accumulating at positions that are themselves tensors.
//!
//! An index out of range makes the call fail, and leaves the model's state as it was.

use super::agree_outside;
use super::index::Lines;
use crate::graph::{Op, Sparse};
use crate::record::{Outcome, attempt, check_range, emit, mistake, with};
use crate::{DType, Dim, Expr, Operand, ReduceOp, Tensor};

impl Tensor {
    /// Adds each element of `source` to this tensor, at the position along `axis` that `index` gives.
    pub fn scatter_add(self, axis: i64, index: Tensor, source: Tensor) -> Tensor {
        self.accumulated("scatter_add", axis, index, source, |old, lines, source| {
            Ok((old + lines.totals(ReduceOp::Sum, source, old)?).to_dtype(old.dtype()))
        })
    }

    /// The largest of the elements of `source` that `index` sends to each position along `axis`. A
    /// position that gets none keeps this tensor's element. Ties share the gradient equally.
    pub fn scatter_max(self, axis: i64, index: Tensor, source: Tensor) -> Tensor {
        self.accumulated("scatter_max", axis, index, source, |old, lines, source| {
            let largest = lines.totals(ReduceOp::Max, source, old)?;
            Ok(lines.counts(old)?.gt(0).where_cond(largest.to_dtype(old.dtype()), old))
        })
    }

    /// The mean of the elements of `source` that `index` sends to each position along `axis`. A
    /// position that gets none keeps this tensor's element.
    pub fn scatter_mean(self, axis: i64, index: Tensor, source: Tensor) -> Tensor {
        self.accumulated("scatter_mean", axis, index, source, |old, lines, source| {
            let (sums, counts) = (lines.totals(ReduceOp::Sum, source, old)?, lines.counts(old)?);
            let means = sums / counts.maximum(1).to_dtype(DType::F32);
            Ok(counts.gt(0).where_cond(means.to_dtype(old.dtype()), old))
        })
    }

    /// Writes each element of `source` at the position along `axis` that `index` gives. Of several
    /// for one position, the last stays.
    pub fn scatter(self, axis: i64, index: Tensor, source: impl Into<Operand>) -> Tensor {
        let source = source.into();
        attempt("scatter", || {
            let lines = Lines::new(self, axis, index)?;
            let source = source.as_tensor(self.dtype()).expand(index.sizes()?);
            let (rows, whole) = (lines.split(source.detach())?, lines.split(self.detach())?);
            let written = if self.is_state()? {
                let values = lines.restore(rows.gathered(lines.winners()?)?, source)?;
                self.overwritten_in_place(self.axis(axis)?, index, values)?
            } else {
                lines.restore(whole.overwritten(lines.index, rows)?, self)?
            };
            if !self.dtype().is_float() {
                return Ok(written);
            }
            written.with_rule(&[self, source], move |g| {
                let (slots, count) = (self.size(axis).expr(), index.size(axis));
                let last = attempt("backward", || lines.index.last_writers(slots));
                let of_source = attempt("backward", || {
                    let writers = last.unsqueeze(2).gathered(lines.index)?;
                    let stays = writers.eq(Tensor::arange(count).unsqueeze(1));
                    lines.restore(
                        stays.where_cond(lines.split(g)?.gathered(lines.index)?, 0),
                        source,
                    )
                });
                let kept =
                    || lines.restore(last.unsqueeze(2).lt(0).where_cond(lines.split(g)?, 0), g);
                vec![attempt("backward", kept), of_source]
            })
        })
    }

    /// Adds the slices of `source` along `axis` to those that the one-axis tensor `index` names.
    pub fn index_add(self, axis: i64, index: Tensor, source: Tensor) -> Tensor {
        attempt("index_add", || {
            let (shape, at, added) = (self.sizes()?, self.axis(axis)?, source.sizes()?);
            let index_shape = index.sizes()?;
            if !agree_outside(&shape, &added, at) || index_shape != [added[at]] {
                return Err(mistake(format!(
                    "the source {added:?} is not a slice of {shape:?} for each index of {index_shape:?}"
                )));
            }
            let index = index.as_indices("indices")?;
            if self.is_sparsely_written(at, added[at])? {
                let index = index.along(at, shape.len())?.broadcast(&added);
                return Ok(self.scatter_add(axis, index, source.summand()?));
            }
            check_range(index, shape[at], "index")?;
            let (outer, inner) = (Expr::product(&shape[..at]), Expr::product(&shape[at + 1..]));
            let rows = source.summand()?.reshaped(&[outer, added[at], inner]);
            let index = index.broadcast(&[outer, added[at]]);
            let sums = rows.scattered(ReduceOp::Sum, index, shape[at])?;
            Ok((self + sums.reshaped(&shape)).to_dtype(self.dtype()))
        })
    }

    /// The i64 tensor `[bins]` of how often each of `0..bins` occurs among these integers.
    pub fn bincount(self, bins: impl Into<Dim>) -> Tensor {
        let bins = bins.into().expr();
        attempt("bincount", || {
            let values = self.as_indices("values")?;
            check_range(values, bins, "value")?;
            let values = values.reshaped(&[Expr::ONE, Expr::product(&self.sizes()?)]);
            let counts = Tensor::sparse(Sparse::Count, &[values], DType::I32, bins)?;
            Ok(counts.to_dtype(DType::I64).reshaped(&[bins]))
        })
    }

    /// The operation `name`, which `combine` does given the old elements, the index and the source.
    fn accumulated(
        self,
        name: &'static str,
        axis: i64,
        index: Tensor,
        source: Tensor,
        combine: fn(Tensor, Lines, Tensor) -> Outcome,
    ) -> Tensor {
        attempt(name, || {
            let (index_shape, source_shape) = (index.sizes()?, source.summand()?.sizes()?);
            if index_shape != source_shape {
                return Err(mistake(format!(
                    "the index is {index_shape:?} but the source is {source_shape:?}"
                )));
            }
            let (lines, at) = (Lines::new(self, axis, index)?, self.axis(axis)?);
            if !self.is_sparsely_written(at, index_shape[at])? {
                return combine(self, lines, source);
            }
            // Equal indices meet at the last of them, which is the one that `scatter` keeps.
            let named = lines.restore(lines.split(self)?.gathered(lines.index)?, source)?;
            let mut among_named = lines;
            among_named.index = lines.winners()?;
            Ok(self.scatter(axis, index, combine(named, among_named, source)?))
        })
    }

    /// Whether this is a state with so many more slots than `count` that sorting the indices takes less
    /// time than a pass over it.
    fn is_sparsely_written(self, axis: usize, count: Expr) -> Outcome<bool> {
        const FEWEST_SLOTS_EACH: i64 = 4;
        let slots = self.sizes()?[axis].at_bounds();
        Ok(count.at_bounds() <= slots / FEWEST_SLOTS_EACH && self.is_state()?)
    }

    fn summand(self) -> Outcome {
        match self.layout()?.0 {
            dtype if dtype.is_float() => Ok(self),
            dtype => Err(mistake(format!("the source is {dtype}")).help("convert it to f32")),
        }
    }

    /// [`Op::Scatter`] of this source.
    pub(crate) fn scattered(self, op: ReduceOp, index: Tensor, slots: Expr) -> Outcome {
        let mut shape = self.sizes()?;
        if std::mem::replace(&mut shape[1], slots) == Expr::ONE {
            return Ok(self.in_slot(op, index, slots));
        }
        Ok(emit(Op::Scatter { op, scratch: Expr::ZERO }, &[self, index], DType::F32, &shape))
    }

    /// The scatter of a source that has one row.
    pub(crate) fn in_slot(self, op: ReduceOp, index: Tensor, slots: Expr) -> Tensor {
        let nothing = emit(Op::Const(op.identity(DType::F32)), &[], DType::F32, &[]);
        Tensor::arange(slots).eq(index).unsqueeze(2).where_cond(self.to_dtype(DType::F32), nothing)
    }

    /// For each slot, the i64 position in these indices `[lines, length]` of the last that names
    /// it, or -1.
    pub(crate) fn last_writers(self, slots: Expr) -> Outcome {
        Ok(Tensor::sparse(Sparse::Last, &[self], DType::I32, slots)?.to_dtype(DType::I64) - 1)
    }

    /// This `[lines, slots, cols]` with `rows` written where `index` says.
    fn overwritten(self, index: Tensor, rows: Tensor) -> Outcome {
        let (dtype, shape) = self.layout()?;
        if shape[2] != Expr::ONE {
            return self.overwritten_by_choice(index, rows);
        }
        let operands = [index, rows.squeeze(2), self.squeeze(2)];
        Ok(Tensor::sparse(Sparse::Overwrite, &operands, dtype, shape[1])?.unsqueeze(2))
    }

    /// [`overwritten`](Self::overwritten), with each slot looking up its last writer.
    pub(crate) fn overwritten_by_choice(self, index: Tensor, rows: Tensor) -> Outcome {
        let last = index.last_writers(self.sizes()?[1])?;
        Ok(last.ge(0).unsqueeze(2).where_cond(rows.gathered(last)?, self))
    }

    /// Whether this is a state's value from before the call.
    fn is_state(self) -> Outcome<bool> {
        let mut id = self.id()?;
        Ok(with(|recorder| {
            let nodes = &recorder.graph.nodes;
            while nodes[id].is_mark() {
                id = nodes[id].inputs[0];
            }
            matches!(nodes[id].op, Op::Read(_))
        }))
    }

    /// A write to state that touches only the elements named. Those of `values` that have the same
    /// position must be equal, since they are stored in no order.
    fn overwritten_in_place(self, axis: usize, index: Tensor, values: Tensor) -> Outcome {
        let (dtype, shape) = self.layout()?;
        let mut flat = index.to_dtype(DType::I64) * Dim::from(Expr::product(&shape[axis + 1..]));
        for other in (0..shape.len()).filter(|&other| other != axis) {
            let step = Dim::from(Expr::product(&shape[other + 1..]));
            flat += Tensor::arange(shape[other]).along(other, shape.len())? * step;
        }
        Ok(emit(Op::Update { axis: shape.len() }, &[self, values, flat], dtype, &shape))
    }
}

impl Lines {
    /// In f32, the elements of `source` that fall on each element of `like`.
    fn totals(&self, op: ReduceOp, source: Tensor, like: Tensor) -> Outcome {
        let slots = self.split(like)?.sizes()?[1];
        self.restore(self.split(source)?.scattered(op, self.index, slots)?, like)
    }

    /// How many indices name each element of `like`.
    fn counts(&self, like: Tensor) -> Outcome {
        let shape = self.split(like)?.sizes()?;
        let counts = Tensor::sparse(Sparse::Count, &[self.index], DType::I32, shape[1])?;
        self.restore(counts.unsqueeze(2).broadcast(&shape), like)
    }

    /// For each index, the position of the last that equals it. The time and room that this takes
    /// do not grow with the number of slots.
    fn winners(&self) -> Outcome {
        let (index, count) = (self.index, self.index.sizes()?[1]);
        if count == Expr::ONE {
            return Ok(index.zeros_like());
        }
        let sort = Sparse::Sort { descending: false, bits: None };
        let order = Tensor::sparse(sort, &[index], DType::I64, count)?;
        let sorted = index.picked(1, order)?;
        let ends =
            Tensor::sparse(Sparse::Search { right: true }, &[sorted, index], DType::I32, count)?;
        order.picked(1, ends.to_dtype(DType::I64) - 1)
    }
}
