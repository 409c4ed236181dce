//! The operations that models are written in.

mod activation;
pub(crate) mod attention;
mod conv;
mod create;
mod cumulative;
mod dropout;
mod einsum;
mod elementwise;
pub(crate) mod experts;
mod fourier;
mod group;
mod index;
mod linear_attention;
mod loss;
mod matmul;
mod normalize;
mod patches;
mod pool;
mod reduce;
mod resize;
mod sample;
mod scatter;
mod sort;
mod special;
mod stencil;
mod view;
mod window;

use std::rc::Rc;

pub use elementwise::Operand;
pub use group::Tensors;
pub(crate) use group::{flattened, refilled};

use crate::graph::{NodeId, Op};
use crate::record::{Outcome, Problem, attempt, emit, mistake, require, try_attempt, with};
use crate::{DType, Dim, Expr};

/// A value in a model. It holds no data: operations on it build the program. Outside a
/// model, as in a test, they are computed, and [`to_vec`](Self::to_vec) reads the result.
///
/// Names, broadcasting, type promotion and edge cases follow PyTorch. A negative axis counts from
/// the last.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub(crate) epoch: u32,
    pub(crate) node: u32,
}

impl Tensor {
    /// What a mistaken operation gives.
    #[doc(hidden)]
    pub const POISON: Tensor = Tensor { epoch: 0, node: u32::MAX };

    #[doc(hidden)]
    pub fn is_poisoned(self) -> bool {
        self.node == u32::MAX
    }

    /// Whether both stand for one node.
    #[doc(hidden)]
    pub fn is_same(self, other: Tensor) -> bool {
        (self.epoch, self.node) == (other.epoch, other.node)
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        try_attempt("dtype", || self.layout()).map_or(DType::F32, |(dtype, _)| dtype)
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<Dim> {
        try_attempt("shape", || self.sizes())
            .unwrap_or_default()
            .into_iter()
            .map(Dim::from)
            .collect()
    }

    /// How many axes it has.
    pub fn rank(self) -> usize {
        self.shape().len()
    }

    /// The size of one axis.
    pub fn size(self, axis: i64) -> Dim {
        try_attempt("size", || Ok(self.sizes()?[self.axis(axis)?])).unwrap_or(Expr::ONE).into()
    }

    /// The same values, through which no gradient flows.
    pub fn detach(self) -> Tensor {
        attempt("detach", || {
            self.layout().map(|(dtype, shape)| emit(Op::Detach, &[self], dtype, &shape))
        })
    }

    /// This value, whose gradient goes to `operands` by `rule` and not by how it was computed.
    pub(crate) fn with_rule(
        self,
        operands: &[Tensor],
        rule: impl Fn(Tensor) -> Vec<Tensor> + 'static,
    ) -> Outcome {
        let (dtype, shape) = self.layout()?;
        let rule = with(|recorder| {
            recorder.rules.push(Rc::new(rule));
            recorder.rules.len() - 1
        });
        Ok(emit(Op::Rule(rule), &[&[self], operands].concat(), dtype, &shape))
    }

    pub(crate) fn id(self) -> Outcome<NodeId> {
        if self.is_poisoned() {
            return Err(Problem::Poisoned);
        }
        let id = self.node as NodeId;
        with(|recorder| match recorder.eager {
            _ if id < recorder.graph.nodes.len() && recorder.tensor(id).is_same(self) => Ok(id),
            None => Err(mistake("this tensor was made in `#[init]` or in another entry point")
                .help("keep it in a `Buffer`, and read that with `get()`")),
            Some(_) => Err(mistake(
                "this tensor was made on another thread, or in a `scope` that has ended",
            )
            .help("take its values along, with `to_vec`")),
        })
    }

    pub(crate) fn layout(self) -> Outcome<(DType, Vec<Expr>)> {
        let id = self.id()?;
        Ok(with(|recorder| {
            (recorder.graph.nodes[id].dtype, recorder.graph.nodes[id].shape.clone())
        }))
    }

    pub(crate) fn sizes(self) -> Outcome<Vec<Expr>> {
        Ok(self.layout()?.1)
    }

    fn axis(self, axis: i64) -> Outcome<usize> {
        let shape = self.sizes()?;
        resolve_axis(axis, shape.len())
            .ok_or_else(|| mistake(format!("a tensor of shape {shape:?} has no axis {axis}")))
    }

    /// Computes `function` in f32, and rounds a half-precision tensor's result once at the end.
    fn in_f32(self, name: &'static str, function: impl FnOnce(Tensor) -> Outcome) -> Tensor {
        attempt(name, || {
            let (dtype, _) = self.layout()?;
            let result = function(self.to_dtype(DType::F32))?;
            Ok(if dtype.is_float() { result.to_dtype(dtype) } else { result })
        })
    }
}

/// Shows the type and the shape, and outside a model the first elements.
impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.layout() {
            Ok((dtype, shape)) => {
                write!(f, "{dtype} {shape:?}").and_then(|()| self.preview(dtype, f))
            }
            Err(_) => f.write_str("Tensor"),
        }
    }
}

fn resolve_axis(axis: i64, rank: usize) -> Option<usize> {
    let resolved = if axis < 0 { axis.checked_add(rank as i64)? } else { axis };
    usize::try_from(resolved).ok().filter(|&resolved| resolved < rank)
}

pub(crate) fn check_sizes(shape: &[Expr]) -> Outcome<()> {
    shape
        .iter()
        .try_for_each(|&size| require(size, || format!("the shape {shape:?} has a negative size")))
}

fn agree_outside(left: &[Expr], right: &[Expr], axis: usize) -> bool {
    left.len() == right.len() && (0..left.len()).all(|at| at == axis || left[at] == right[at])
}

/// The shape that both broadcast to.
fn broadcast_shapes(left: &[Expr], right: &[Expr]) -> Outcome<Vec<Expr>> {
    let rank = left.len().max(right.len());
    let size = |shape: &[Expr], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(Expr::ONE, |at| shape[at])
    };
    let common = |axis| match (size(left, axis), size(right, axis)) {
        (a, b) if a == b || b == Expr::ONE => Ok(a),
        (a, b) if a == Expr::ONE => Ok(b),
        (a, b) => Err(mistake(format!(
            "the shapes {left:?} and {right:?} do not broadcast: {a} is not {b}"
        ))
        .help("axes are matched from the last, and must be equal or 1")),
    };
    (0..rank).map(common).collect()
}
