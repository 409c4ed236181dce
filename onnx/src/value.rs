//! What a node makes, and the rearrangements that keep a known value known.

use tensorweld_ir::{DType, Dim, Expr, Tensor};

use crate::Result;
use crate::known::Known;

#[derive(Clone, Debug)]
pub enum Value {
    Tensor(Tensor),
    Known(Known),
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value::Tensor(tensor)
    }
}

impl From<Known> for Value {
    fn from(known: Known) -> Value {
        Value::Known(known)
    }
}

pub fn shape_of(tensor: Tensor) -> Vec<Expr> {
    tensor.shape().into_iter().map(Dim::expr).collect()
}

/// The shape that all of these broadcast to.
pub fn broadcast(shapes: &[Vec<Expr>]) -> Result<Vec<Expr>> {
    let mut common = vec![Expr::ONE; shapes.iter().map(Vec::len).max().unwrap_or(0)];
    for shape in shapes {
        for (common, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
            if *common == Expr::ONE {
                *common = size;
            } else if size != Expr::ONE && size != *common {
                refuse!("the shapes {shapes:?} do not broadcast");
            }
        }
    }
    Ok(common)
}

/// A tensor with one axis, shaped to broadcast along `axis` of one with `rank`.
pub fn along(line: Tensor, axis: usize, rank: usize) -> Tensor {
    (axis + 1..rank).fold(line, |line, _| line.unsqueeze(-1))
}

impl Value {
    pub fn tensor(&self) -> Tensor {
        match self {
            Value::Tensor(tensor) => *tensor,
            Value::Known(known) => known.tensor(),
        }
    }

    pub fn known(&self) -> Option<&Known> {
        if let Value::Known(known) = self { Some(known) } else { None }
    }

    pub fn dtype(&self) -> DType {
        self.known().map_or_else(|| self.tensor().dtype(), |known| known.dtype)
    }

    pub fn shape(&self) -> Vec<Expr> {
        match self {
            Value::Tensor(tensor) => shape_of(*tensor),
            Value::Known(known) => known.shape.iter().map(|&size| (size as i64).into()).collect(),
        }
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// A known value of this shape, whose element at each position is this one's at `source` of it.
    fn rearranged(
        &self,
        shape: &[Expr],
        source: impl Fn(&[usize]) -> Option<Vec<usize>>,
    ) -> Option<Value> {
        let known = self.known()?;
        Known::from_fn(known.dtype, shape, |position| known.at(&source(position)?)).map(Value::from)
    }

    /// One size may be -1.
    pub fn reshape(&self, shape: &[Expr]) -> Value {
        let reshaped = self.tensor().reshape(shape.to_vec());
        match self.known().filter(|_| !reshaped.is_poisoned()) {
            Some(known) => match reshaped.shape().iter().map(|size| size.known()).collect() {
                Some(shape) => Known { shape, ..known.clone() }.into(),
                None => reshaped.into(),
            },
            None => reshaped.into(),
        }
    }

    /// `order` names each axis once.
    pub fn permute(&self, order: &[usize]) -> Value {
        let own = self.shape();
        let shape = Vec::from_iter(order.iter().map(|&axis| own[axis]));
        let source = |position: &[usize]| {
            let mut source = position.to_vec();
            order.iter().zip(position).for_each(|(&axis, &at)| source[axis] = at);
            Some(source)
        };
        self.rearranged(&shape, source).unwrap_or_else(|| {
            self.tensor().permute(Vec::from_iter(order.iter().map(|&axis| axis as i64))).into()
        })
    }

    /// Broadcasts it with a tensor of this shape.
    pub fn expand(&self, shape: &[Expr]) -> Result<Value> {
        if shape.iter().any(|size| size.upper_bound() < 0) {
            refuse!("the shape {shape:?} has a negative size");
        }
        let shape = broadcast(&[self.shape(), shape.to_vec()])?;
        let known = self.rearranged(&shape, |position| Some(position.to_vec()));
        Ok(known.unwrap_or_else(|| self.tensor().expand(shape).into()))
    }

    /// The slices from `start` to before `end`, `step` apart. Neither bound counts from the end.
    pub fn slice(&self, axis: usize, start: Expr, end: Expr, step: i64) -> Value {
        let mut shape = self.shape();
        shape[axis] = (end - start).div_ceil(step);
        let source = |position: &[usize]| {
            let mut source = position.to_vec();
            source[axis] =
                usize::try_from((start + step * position[axis] as i64).as_const()?).ok()?;
            (source[axis] < self.known()?.shape[axis]).then_some(source)
        };
        self.rearranged(&shape, source).unwrap_or_else(|| {
            let range = self.tensor().narrow(axis as i64, start, end - start);
            range.slice(axis as i64, 0, end - start, step as usize).into()
        })
    }

    pub fn flip(&self, axis: usize) -> Value {
        let source = |position: &[usize]| {
            let mut source = position.to_vec();
            source[axis] = self.known()?.shape[axis] - 1 - position[axis];
            Some(source)
        };
        self.rearranged(&self.shape(), source)
            .unwrap_or_else(|| self.tensor().flip(axis as i64).into())
    }

    pub fn cat(parts: &[&Value], axis: usize) -> Value {
        let joined = Tensor::cat(parts.iter().map(|part| part.tensor()), axis as i64);
        let element = |position: &[usize]| {
            let mut position = position.to_vec();
            for part in parts {
                let part = part.known().filter(|part| part.dtype == joined.dtype())?;
                match position[axis].checked_sub(part.shape[axis]) {
                    Some(rest) => position[axis] = rest,
                    None => return part.at(&position),
                }
            }
            None
        };
        let known = (!joined.is_poisoned())
            .then(|| Known::from_fn(joined.dtype(), &shape_of(joined), element));
        known.flatten().map_or(joined.into(), Value::from)
    }

    /// `numpy.take`: the axes of `indices` stand in place of `axis`.
    pub fn take(&self, axis: usize, indices: &Value) -> Value {
        let (own, rank) = (self.shape(), indices.rank());
        let shape = [&own[..axis], &indices.shape(), &own[axis + 1..]].concat();
        let from_start =
            |index: Expr| if index.upper_bound() < 0 { index + own[axis] } else { index };
        let source = |position: &[usize]| {
            let index = from_start(indices.known()?.at(&position[axis..axis + rank])?.size()?);
            let index = usize::try_from(index.as_const()?).ok()?;
            (index < self.known()?.shape[axis])
                .then(|| [&position[..axis], &[index], &position[axis + rank..]].concat())
        };
        self.rearranged(&shape, source).unwrap_or_else(|| {
            let taken = match indices.known().and_then(|known| known.only()?.size()) {
                Some(index) => self.tensor().narrow(axis as i64, index, 1),
                None => {
                    let indices = wrapped(indices.tensor(), own[axis]).reshape(-1);
                    self.tensor().index_select(axis as i64, indices)
                }
            };
            taken.reshape(shape.clone()).into()
        })
    }
}

/// Indices into an axis of `length`, none of which counts from its end.
pub fn wrapped(indices: Tensor, length: Expr) -> Tensor {
    let indices = if indices.dtype().is_float() { indices } else { indices.to_dtype(DType::I64) };
    indices.lt(0).where_cond(indices + Dim::from(length), indices)
}
