//! Reading and accumulating at positions that are themselves tensors.
//!
//! An index out of range makes the call fail, and leaves the model's state as it was.

use super::agree_outside;
use crate::graph::Op;
use crate::record::{Outcome, attempt, check_range, emit, mistake, require};
use crate::{DType, Dim, Expr, Operand, ReduceOp, Tensor};

impl Tensor {
    /// The rows of this `[count, width]` table that `ids` names: `[..ids, width]`.
    pub fn embedding(self, ids: Tensor) -> Tensor {
        attempt("embedding", || {
            let (table, mut shape) = (self.sizes()?, ids.sizes()?);
            let [_, width] = table[..] else {
                return Err(mistake(format!("the table is {table:?}, not [count, width]")));
            };
            shape.push(width);
            Ok(self.index_select(0, ids.reshape(-1)).reshaped(&shape))
        })
    }

    /// The slices along `axis` that the one-axis tensor `index` names.
    pub fn index_select(self, axis: i64, index: Tensor) -> Tensor {
        attempt("index_select", || {
            let (shape, at, index_shape) = (self.sizes()?, self.axis(axis)?, index.sizes()?);
            if index_shape.len() != 1 {
                return Err(mistake(format!(
                    "the index is {index_shape:?}, but must have one axis"
                )));
            }
            let index = index.as_indices("indices")?;
            check_range(index, shape[at], "index")?;
            self.taken(at, index)
        })
    }

    /// [`narrow`](Self::narrow) from `start`, an integer scalar that may change on every call.
    pub fn narrow_at(self, axis: i64, start: Tensor, length: impl Into<Dim>) -> Tensor {
        let length = length.into();
        attempt("narrow_at", || {
            let at = self.axis(axis)?;
            self.taken(at, Tensor::arange(length) + self.checked_start(at, start, length.expr())?)
        })
    }

    /// This tensor with `values` in place of its slices along `axis` from `start`, an integer
    /// scalar: how a cache is filled.
    pub fn write_at(self, axis: i64, start: Tensor, values: Tensor) -> Tensor {
        attempt("write_at", || {
            let ((dtype, shape), at, part) = (self.layout()?, self.axis(axis)?, values.sizes()?);
            if !agree_outside(&shape, &part, at) {
                return Err(mistake(format!(
                    "the tensor {shape:?} and the values {part:?} differ outside axis {axis}"
                )));
            }
            require(part[at] - 1, || format!("the values {part:?} are empty"))?;
            let operands = [self, values.to_dtype(dtype), self.checked_start(at, start, part[at])?];
            Ok(emit(Op::Update { axis: at }, &operands, dtype, &shape))
        })
    }

    /// [`Op::Update`] as a choice for each element.
    pub(crate) fn updated(self, axis: usize, start: Tensor, values: Tensor) -> Outcome {
        let (shape, length) = (self.sizes()?, values.sizes()?[axis]);
        if start.rank() > 0 {
            let (count, row) = (Expr::product(&shape[..axis]), Expr::product(&shape[axis..]));
            let index =
                start.reshaped(&[Expr::product(&start.sizes()?)]).clamp(0, Dim::from(count - 1));
            let writers = index
                .eq(Tensor::arange(count).unsqueeze(1))
                .where_cond(Tensor::arange(index.size(0)), -1);
            let last = writers.reduced(ReduceOp::Max, &[1])?;
            let written = values.reshaped(&[index.sizes()?[0], row]).taken(0, last.squeeze(1))?;
            return Ok(last
                .ge(0)
                .where_cond(written, self.reshaped(&[count, row]))
                .reshaped(&shape));
        }
        let position =
            Tensor::arange(shape[axis]) - start.minimum(Dim::from(shape[axis] - length)).maximum(0);
        let inside = position.ge(0) & position.lt(Dim::from(length));
        let placed = if length == Expr::ONE { values } else { values.taken(axis, position)? };
        Ok(inside.along(axis, shape.len())?.where_cond(placed, self))
    }

    /// For integers `[..]`, the i64 tensor `[.., classes]` that is 1 at each one's position.
    pub fn one_hot(self, classes: impl Into<Dim>) -> Tensor {
        let classes = classes.into();
        attempt("one_hot", || {
            let labels = self.as_indices("classes")?;
            check_range(labels, classes.expr(), "class")?;
            Ok(labels.unsqueeze(-1).eq(Tensor::arange(classes)).to_dtype(DType::I64))
        })
    }

    /// For each element of `index`, this tensor's element with that position along `axis`.
    pub fn gather(self, axis: i64, index: Tensor) -> Tensor {
        attempt("gather", || {
            let lines = Lines::new(self, axis, index)?;
            lines.restore(lines.split(self)?.gathered(lines.index)?, index)
        })
    }

    /// Adds each element of `source` to this tensor, at the position along `axis` that `index` gives.
    pub fn scatter_add(self, axis: i64, index: Tensor, source: Tensor) -> Tensor {
        attempt("scatter_add", || {
            let (index_shape, source_shape) = (index.sizes()?, source.summand()?.sizes()?);
            if index_shape != source_shape {
                return Err(mistake(format!(
                    "the index is {index_shape:?} but the source is {source_shape:?}"
                )));
            }
            let lines = Lines::new(self, axis, index)?;
            let added = lines.split(source)?.scattered(lines.index, self.size(axis).expr())?;
            Ok((self + lines.restore(added, self)?).to_dtype(self.dtype()))
        })
    }

    /// Writes each element of `source` at the position along `axis` that `index` gives. Of several
    /// for one position, the last stays. It takes time for each pair of a position and an index.
    pub fn scatter(self, axis: i64, index: Tensor, source: impl Into<Operand>) -> Tensor {
        let source = source.into();
        attempt("scatter", || {
            let lines = Lines::new(self, axis, index)?;
            let source = source.as_tensor(self.dtype()).expand(index.sizes()?);
            let is_hit = lines.index.unsqueeze(1).eq(Tensor::arange(self.size(axis)).unsqueeze(1));
            let writers = is_hit.where_cond(Tensor::arange(index.size(axis)), -1);
            let last = writers.reduced(ReduceOp::Max, &[2])?;
            let written = lines.split(source)?.gathered(last.squeeze(2))?;
            lines.restore(last.ge(0).where_cond(written, lines.split(self)?), self)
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
            check_range(index, shape[at], "index")?;
            let (outer, inner) = (Expr::product(&shape[..at]), Expr::product(&shape[at + 1..]));
            let rows = source.summand()?.reshaped(&[outer, added[at], inner]);
            let sums = rows.scattered(index.broadcast(&[outer, added[at]]), shape[at])?;
            Ok((self + sums.reshaped(&shape)).to_dtype(self.dtype()))
        })
    }

    fn summand(self) -> Outcome {
        match self.layout()?.0 {
            dtype if dtype.is_float() => Ok(self),
            dtype => Err(mistake(format!("the source is {dtype}")).help("convert it to f32")),
        }
    }

    /// The slices that the one-axis i64 `index` names, clamped and not checked.
    pub(crate) fn taken(self, axis: usize, index: Tensor) -> Outcome {
        let (mut shape, count) = (self.sizes()?, index.sizes()?[0]);
        let (outer, inner) = (Expr::product(&shape[..axis]), Expr::product(&shape[axis + 1..]));
        let table = self.reshaped(&[outer, shape[axis], inner]);
        shape[axis] = count;
        Ok(table.gathered(index.broadcast(&[outer, count]))?.reshaped(&shape))
    }

    /// This tensor of one integer, as an i64 with no axes.
    pub(super) fn as_offset(self) -> Outcome {
        match self.sizes()? {
            shape if Expr::product(&shape) == Expr::ONE => {
                Ok(self.as_indices("positions")?.reshaped(&[]))
            }
            shape => Err(mistake(format!("the start is {shape:?}, not one integer"))),
        }
    }

    fn checked_start(self, axis: usize, start: Tensor, length: Expr) -> Outcome {
        let (shape, start) = (self.sizes()?, start.as_offset()?);
        let room = shape[axis] - length;
        require(room, || format!("axis {axis} of {shape:?} does not have {length} elements"))?;
        check_range(start, room + 1, "start")?;
        Ok(start)
    }

    pub(super) fn as_indices(self, what: &str) -> Outcome {
        match self.layout()?.0 {
            dtype if dtype.is_integer() => Ok(self.to_dtype(DType::I64)),
            dtype => Err(mistake(format!("the {what} are {dtype}, not integers"))
                .help("declare them as i64")),
        }
    }

    pub(crate) fn gathered(self, index: Tensor) -> Outcome {
        let (dtype, mut shape) = self.layout()?;
        let is_empty = shape[1] == Expr::ZERO;
        shape[1] = index.sizes()?[1];
        Ok(if is_empty {
            Tensor::splat(0.0, dtype, &shape)
        } else {
            emit(Op::Gather, &[self, index], dtype, &shape)
        })
    }

    pub(crate) fn scattered(self, index: Tensor, slots: Expr) -> Outcome {
        let mut shape = self.sizes()?;
        if std::mem::replace(&mut shape[1], slots) == Expr::ONE {
            let is_slot = Tensor::arange(slots).eq(index).unsqueeze(2);
            return Ok(is_slot.where_cond(self.to_dtype(DType::F32), 0.0));
        }
        Ok(emit(Op::ScatterAdd, &[self, index], DType::F32, &shape))
    }
}

impl Tensor {
    /// [`gather`](Self::gather) for indices that are known to be in range.
    pub(super) fn picked(self, axis: i64, index: Tensor) -> Outcome {
        let lines = Lines::unchecked(axis, index)?;
        lines.restore(lines.split(self)?.gathered(lines.index)?, index)
    }
}

/// Tensors seen as independent lines along one axis.
struct Lines {
    axis: i64,
    /// `[lines, length]`.
    index: Tensor,
}

impl Lines {
    fn new(tensor: Tensor, axis: i64, index: Tensor) -> Outcome<Lines> {
        let (shape, index_shape, at) = (tensor.sizes()?, index.sizes()?, tensor.axis(axis)?);
        if !agree_outside(&shape, &index_shape, at) {
            return Err(mistake(format!(
                "the input {shape:?} and the index {index_shape:?} differ outside axis {axis}"
            ))
            .help("`narrow` or `expand` one of them"));
        }
        let index = index.as_indices("indices")?;
        check_range(index, shape[at], "index")?;
        Lines::unchecked(axis, index)
    }

    fn unchecked(axis: i64, index: Tensor) -> Outcome<Lines> {
        let lines = Lines { axis, index };
        Ok(Lines { axis, index: lines.split(index)?.squeeze(2) })
    }

    /// `[lines, length, 1]`.
    fn split(&self, tensor: Tensor) -> Outcome {
        let moved = tensor.transpose(self.axis, -1);
        let shape = moved.sizes()?;
        let (lines, length) = shape.split_at(shape.len() - 1);
        Ok(moved.reshaped(&[Expr::product(lines), length[0], Expr::ONE]))
    }

    fn restore(&self, lines: Tensor, like: Tensor) -> Outcome {
        Ok(lines.reshaped(&like.transpose(self.axis, -1).sizes()?).transpose(self.axis, -1))
    }
}
