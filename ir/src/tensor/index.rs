//! Reading and accumulating at positions that are themselves tensors.
//!
//! An index out of range makes the call fail, and leaves the model's state as it was.

use crate::graph::Op;
use crate::record::{Outcome, attempt, check_range, emit, mistake};
use crate::{DType, Expr, Tensor};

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
            let (mut shape, at, index_shape) = (self.sizes()?, self.axis(axis)?, index.sizes()?);
            let [count] = index_shape[..] else {
                return Err(mistake(format!(
                    "the index is {index_shape:?}, but must have one axis"
                )));
            };
            let index = index.as_indices("indices")?;
            check_range(index, shape[at], "index")?;
            let (outer, inner) = (Expr::product(&shape[..at]), Expr::product(&shape[at + 1..]));
            let table = self.reshaped(&[outer, shape[at], inner]);
            shape[at] = count;
            Ok(table.gathered(index.broadcast(&[outer, count]))?.reshaped(&shape))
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
            let (index_shape, (dtype, source_shape)) = (index.sizes()?, source.layout()?);
            if index_shape != source_shape {
                return Err(mistake(format!(
                    "the index is {index_shape:?} but the source is {source_shape:?}"
                )));
            }
            if !dtype.is_float() {
                return Err(mistake(format!("the source is {dtype}")).help("convert it to f32"));
            }
            let lines = Lines::new(self, axis, index)?;
            let added = lines.split(source)?.scattered(lines.index, self.size(axis).expr())?;
            Ok((self + lines.restore(added, self)?).to_dtype(self.dtype()))
        })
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

/// Tensors seen as independent lines along one axis.
struct Lines {
    axis: i64,
    /// `[lines, length]`.
    index: Tensor,
}

impl Lines {
    fn new(tensor: Tensor, axis: i64, index: Tensor) -> Outcome<Lines> {
        let (shape, index_shape, at) = (tensor.sizes()?, index.sizes()?, tensor.axis(axis)?);
        if shape.len() != index_shape.len()
            || (0..shape.len()).any(|i| i != at && shape[i] != index_shape[i])
        {
            return Err(mistake(format!(
                "the input {shape:?} and the index {index_shape:?} differ outside axis {axis}"
            ))
            .help("`narrow` or `expand` one of them"));
        }
        let index = index.as_indices("indices")?;
        check_range(index, shape[at], "index")?;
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
