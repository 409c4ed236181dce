//! Reading, and writing slices, at positions that are themselves tensors.
//!
//! An index out of range makes the call fail, and leaves the model's state as it was.

use super::agree_outside;
use crate::graph::Op;
use crate::record::{Outcome, attempt, check_range, emit, mistake, require, with};
use crate::{DType, Dim, Expr, Tensor};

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
        let shape = self.sizes()?;
        if start.rank() > 0 {
            let (count, row) = (Expr::product(&shape[..axis]), Expr::product(&shape[axis..]));
            let writes = Expr::product(&start.sizes()?);
            let index = start.reshaped(&[Expr::ONE, writes]).clamp(0, Dim::from(count - 1));
            let rows = values.reshaped(&[Expr::ONE, writes, row]);
            let whole = self.reshaped(&[Expr::ONE, count, row]);
            return Ok(whole.overwritten_by_choice(index, rows)?.reshaped(&shape));
        }
        let length = values.sizes()?[axis];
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

    /// The slices that the one-axis i64 `index` names, clamped and not checked.
    pub(crate) fn taken(self, axis: usize, index: Tensor) -> Outcome {
        let (mut shape, count) = (self.sizes()?, index.sizes()?[0]);
        let (outer, inner) = (Expr::product(&shape[..axis]), Expr::product(&shape[axis + 1..]));
        let table = self.reshaped(&[outer, shape[axis], inner]);
        shape[axis] = count;
        Ok(table.gathered(index.broadcast(&[outer, count]))?.reshaped(&shape))
    }

    /// These lengths of a recurrent layer's sequences, as i64. One that is negative or above `longest`
    /// makes the call fail.
    #[doc(hidden)]
    pub fn checked_lengths(self, longest: impl Into<Dim>) -> Tensor {
        let longest = longest.into().expr();
        attempt("resume", || {
            let lengths = self.as_indices("lengths")?;
            check_range(lengths, longest + 1, "sequence length")?;
            Ok(lengths)
        })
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

    /// [`gather`](Self::gather) for indices that are known to be in range.
    pub(super) fn picked(self, axis: i64, index: Tensor) -> Outcome {
        let lines = Lines::unchecked(self.axis(axis)?, index, false)?;
        lines.restore(lines.split(self)?.gathered(lines.index)?, index)
    }
}

/// Tensors seen as independent lines along one axis.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    axis: usize,
    /// An index moves all that the later axes hold, as one that was expanded along them does.
    moves_rows: bool,
    /// `[lines, length]`.
    pub index: Tensor,
}

impl Lines {
    pub fn new(tensor: Tensor, axis: i64, index: Tensor) -> Outcome<Lines> {
        let (shape, index_shape, at) = (tensor.sizes()?, index.sizes()?, tensor.axis(axis)?);
        if !agree_outside(&shape, &index_shape, at) {
            return Err(mistake(format!(
                "the input {shape:?} and the index {index_shape:?} differ outside axis {axis}"
            ))
            .help("`narrow` or `expand` one of them"));
        }
        let id = index.id()?;
        let moves_rows = with(|recorder| {
            let nodes = &recorder.graph.nodes;
            nodes[id].op == Op::Broadcast
                && Expr::product(&nodes[nodes[id].inputs[0]].shape[at + 1..]) == Expr::ONE
                && (Expr::product(&shape[at + 1..]) - 1).is_non_negative()
        });
        let later = (at + 1..shape.len()).filter(|_| moves_rows);
        let index = later.fold(index, |index, axis| index.sliced(axis, Expr::ZERO, Expr::ONE));
        let index = index.as_indices("indices")?;
        check_range(index, shape[at], "index")?;
        Lines::unchecked(at, index, moves_rows)
    }

    fn unchecked(axis: usize, index: Tensor, moves_rows: bool) -> Outcome<Lines> {
        let lines = Lines { axis, moves_rows, index };
        Ok(Lines { index: lines.split(index)?.squeeze(2), ..lines })
    }

    /// `[lines, length, what an index moves]`.
    pub fn split(&self, tensor: Tensor) -> Outcome {
        let shape = self.turned(tensor).sizes()?;
        let (lines, rest) =
            shape.split_at(if self.moves_rows { self.axis } else { shape.len() - 1 });
        Ok(self.turned(tensor).reshaped(&[
            Expr::product(lines),
            rest[0],
            Expr::product(&rest[1..]),
        ]))
    }

    pub fn restore(&self, lines: Tensor, like: Tensor) -> Outcome {
        Ok(self.turned(lines.reshaped(&self.turned(like).sizes()?)))
    }

    fn turned(&self, tensor: Tensor) -> Tensor {
        if self.moves_rows { tensor } else { tensor.transpose(self.axis as i64, -1) }
    }
}
