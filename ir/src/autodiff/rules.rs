//! The gradient of each primitive, with PyTorch's conventions at kinks and ties.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::graph::{Node, NodeId, Op, inverse};
use crate::record::{Outcome, mistake, with};
use crate::tensor::attention::Attending;
use crate::tensor::experts;
use crate::{BinaryOp, Expr, ReduceOp, Tensor, UnaryOp};

/// The gradient for each input of `node`, from the gradient `g` of its value `y` or of its first
/// result. Those that nothing needs are dropped later, as dead code.
pub(super) fn pull_back(node: &Node, y: Tensor, g: Tensor) -> Outcome<Vec<Option<Tensor>>> {
    let inputs: Vec<Tensor> =
        with(|recorder| node.inputs.iter().map(|&input| recorder.tensor(input)).collect());
    let results = || {
        with(|recorder| {
            Vec::from_iter(recorder.graph.results(y.node as NodeId).map(|id| recorder.tensor(id)))
        })
    };
    let x = inputs[0];
    let (dtype, shape) = x.layout()?;
    let gradients = match node.op {
        Op::Unary(op) => return Ok(vec![unary(op, x, y, g)]),
        Op::Binary(op) => {
            return Ok(
                binary(op, x, inputs[1], y, g).map_or(Vec::new(), |pair| pair.map(Some).into())
            );
        }
        Op::Select => {
            return Ok(vec![None, Some(x.where_cond(g, 0.0)), Some(x.where_cond(0.0, g))]);
        }
        Op::Cast | Op::Copy => vec![g.to_dtype(dtype)],
        Op::AllReduce => vec![g.all_reduce()],
        Op::Reshape => vec![g.reshaped(&shape)],
        Op::Permute(ref order) => vec![g.permuted(&inverse(order))],
        Op::Broadcast => {
            let stretched: Vec<usize> =
                (0..shape.len()).filter(|&axis| shape[axis] != node.shape[axis]).collect();
            vec![g.summed(&stretched)?]
        }
        Op::Unfold { axis, stride, dilation } => {
            let fresh = [x.alias()];
            let windows = fresh[0].windows_by_copies(axis, &node.shape, stride, dilation)?;
            return super::pull(&[(windows, g)], &fresh);
        }
        Op::Flip { axis } => vec![g.flip(axis as i64)],
        Op::Concat { axis } => g.split(
            inputs.iter().map(|part| part.size(axis as i64)).collect::<Vec<_>>(),
            axis as i64,
        ),
        Op::Reduce { op: ReduceOp::Sum, .. } => vec![g.broadcast(&shape)],
        Op::Reduce { op: ReduceOp::Max | ReduceOp::Min, ref axes } => {
            let chosen = x.eq(y).to_dtype(dtype);
            vec![g / chosen.summed(axes)? * chosen]
        }
        Op::Gather => vec![g.scattered(ReduceOp::Sum, inputs[1], shape[1])?.to_dtype(dtype)],
        Op::Scatter { op: ReduceOp::Sum, .. } => vec![g.gathered(inputs[1])?.to_dtype(dtype)],
        Op::Scatter { .. } => {
            let chosen = x.eq(y.gathered(inputs[1])?);
            let ties =
                chosen.to_dtype(g.dtype()).scattered(ReduceOp::Sum, inputs[1], node.shape[1])?;
            let shares = (g / ties.maximum(1.0)).gathered(inputs[1])?;
            vec![chosen.where_cond(shares, 0.0).to_dtype(dtype)]
        }
        Op::Matmul { tf32, .. } => {
            let (g, b) = (g.to_dtype(dtype), inputs[1]);
            vec![product_like(x, g, b.t(), tf32)?, product_like(b, x.t(), g, tf32)?]
        }
        Op::GroupedMatmul { tf32, grouping } => {
            experts::gradients(grouping, tf32, &inputs, g, lies_transposed(inputs[1])?)?
        }
        Op::Attention(ref own) => return Attending::of(own, &inputs).gradients(&results(), g),
        Op::Window(ref own) => return own.gradients(&inputs, &results(), g),
        Op::Update { axis } => {
            let (part, start) = (inputs[1], inputs[2]);
            let of_part = match start.rank() {
                0 => g.taken(axis, Tensor::arange(part.size(axis as i64)) + start)?,
                _ => g
                    .flatten(0, axis as i64 - 1)
                    .taken(0, start.reshape(-1))?
                    .reshaped(&part.sizes()?),
            };
            vec![g.updated(axis, start, part.zeros_like())?, of_part]
        }
        Op::Rule(rule) => with(|recorder| recorder.rules[rule].clone())(g),
        // Whoever records one gives it a rule. Without that, all before it would stop learning.
        Op::AttentionGrad(_)
        | Op::Reduce { op: ReduceOp::Product, .. }
        | Op::PrefixScan(_)
        | Op::Loop(_)
        | Op::Call(_)
        | Op::Result(_)
        | Op::Decode(_)
        | Op::Matvec
        | Op::Foreign(_)
        | Op::PartialSums => {
            return Err(mistake("this fused operation has no gradient")
                .help("give it one with `with_gradient`, or `detach` it"));
        }
        // A slice's gradient is gathered with its siblings'. The others have no smooth input.
        Op::Slice { .. }
        | Op::Input(_)
        | Op::Read(_)
        | Op::Table(_)
        | Op::Sparse { .. }
        | Op::Const(_)
        | Op::Size(_)
        | Op::Iota
        | Op::Random { .. }
        | Op::Check { .. }
        | Op::Detach => Vec::new(),
    };
    Ok(gradients.into_iter().map(Some).collect())
}

fn unary(op: UnaryOp, x: Tensor, y: Tensor, g: Tensor) -> Option<Tensor> {
    Some(match op {
        UnaryOp::Neg => -g,
        UnaryOp::Abs => g * x.sign(),
        UnaryOp::Exp => g * y,
        UnaryOp::Log => g / x,
        UnaryOp::Log1p => g / (x + 1.0),
        UnaryOp::Sqrt => g / (y * 2.0),
        UnaryOp::Rsqrt => g * (y * y * y * -0.5),
        UnaryOp::Sin => g * x.cos(),
        UnaryOp::Cos => g * -x.sin(),
        UnaryOp::Tanh => g * (1.0 - y * y),
        UnaryOp::Sigmoid => g * (y * (1.0 - y)),
        UnaryOp::Erf => g * ((-(x * x)).exp() * FRAC_2_SQRT_PI),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Trunc => g.zeros_like(),
        UnaryOp::Not => return None,
    })
}

fn binary(op: BinaryOp, a: Tensor, b: Tensor, y: Tensor, g: Tensor) -> Option<[Tensor; 2]> {
    let unless_beaten = |first: Tensor, second: Tensor| {
        let share = a.eq(b).where_cond(g * 0.5, g);
        [share.masked_fill(first, 0.0), share.masked_fill(second, 0.0)]
    };
    Some(match op {
        BinaryOp::Add => [g, g],
        BinaryOp::Sub => [g, -g],
        BinaryOp::Mul => [g * b, g * a],
        BinaryOp::Div => [g / b, -g * (y / b)],
        BinaryOp::Rem => [g, -g * (a / b).trunc()],
        BinaryOp::Pow => [
            (g * (b * a.pow(b - 1.0))).masked_fill(b.eq(0.0), 0.0),
            g * (y * a.log()).masked_fill(a.eq(0.0) & b.ge(0.0), 0.0),
        ],
        BinaryOp::Max => unless_beaten(a.lt(b), a.gt(b)),
        BinaryOp::Min => unless_beaten(a.gt(b), a.lt(b)),
        BinaryOp::Eq
        | BinaryOp::Ne
        | BinaryOp::Lt
        | BinaryOp::Le
        | BinaryOp::And
        | BinaryOp::Or
        | BinaryOp::Xor => return None,
    })
}

/// `left × right` as the gradient of `operand`. If that is a transposed tensor, the product is
/// taken transposed too, so that the gradient is laid out like the tensor it updates.
fn product_like(operand: Tensor, left: Tensor, right: Tensor, tf32: bool) -> Outcome {
    Ok(if lies_transposed(operand)? {
        right.t().batched_product(left.t(), tf32)?.to_dtype(operand.dtype()).t()
    } else {
        left.batched_product(right, tf32)?.to_dtype(operand.dtype())
    })
}

fn lies_transposed(operand: Tensor) -> Outcome<bool> {
    let mut id = operand.id()?;
    Ok(with(|recorder| {
        let nodes = &recorder.graph.nodes;
        while matches!(nodes[id].op, Op::Reshape | Op::Cast | Op::Broadcast) {
            id = nodes[id].inputs[0];
        }
        let moves_innermost =
            matches!(&nodes[id].op, Op::Permute(order) if order.last() != Some(&(order.len() - 1)));
        moves_innermost && !nodes[id].shape.ends_with(&[Expr::ONE])
    }))
}
