//! Which tiles of attention's scores a mask hides, and which it leaves alone.
//!
//! Bounds on the mask follow from bounds on its operands over each tile, by interval arithmetic. So
//! a mask that compares the queries' positions or documents with the keys' takes one pass over each.
//! Anything else is evaluated at every score, once for all the layers that share it.

use rustc_hash::FxHashMap;

use crate::analysis::{follow, ingredients, probe};
use crate::graph::{MASK_TILE, NodeId, Op};
use crate::record::{Outcome, emit, recorded, tensor_at, with};
use crate::{BinaryOp, DType, Expr, ReduceOp, Tensor, UnaryOp, Var};

/// How many operations deep intervals are followed.
const DEEPEST: usize = 8;
/// Integers that are smaller than this can be added and negated without wrapping.
const SAFE: i64 = 1 << 61;

/// Each mask's tiles, by its node in the old graph.
#[derive(Default)]
pub(super) struct Known(FxHashMap<NodeId, Tensor>);

impl Known {
    /// The mask's [`Modifier::Tiles`](crate::graph::Modifier::Tiles).
    pub fn of(&mut self, old: NodeId, mask: Tensor) -> Outcome {
        if let Some(&known) = self.0.get(&old) {
            return Ok(known);
        }
        let ([least, most], mut shape) = (bounds(mask, 0)?, mask.sizes()?);
        shape[2..].iter_mut().for_each(|size| *size = size.div_ceil(MASK_TILE));
        Ok(*self.0.entry(old).or_insert((least + most).to_dtype(DType::U8).broadcast(&shape)))
    }
}

/// For each tile of these integers or bools, an i64 that none is below and one that none is above.
fn bounds(x: Tensor, depth: usize) -> Outcome<[Tensor; 2]> {
    use BinaryOp::{Add, And, Eq, Le, Lt, Max, Min, Ne, Or, Sub};
    let (varies, (op, operands)) = (varying_axes(x)?, operation(x)?);
    if !(varies[2] && varies[3]) || depth == DEEPEST {
        return extremes(x, varies);
    }
    let of = |x: Tensor| bounds(x, depth + 1);
    let (dtype, read) = (x.dtype(), operands.last().map(|own| own.dtype()));
    let flags = |both: [Tensor; 2]| both.map(|own| own.to_dtype(DType::I64));
    Ok(match (op, &operands[..]) {
        // As in a test of an additive mask, which chooses between constants.
        (Op::Binary(op @ (Eq | Ne)), &[a, b]) if a.dtype().is_float() => {
            let shape = x.sizes()?;
            let compared = |a| emit(Op::Binary(op), &[a, b], DType::Bool, &shape);
            match operation(a)? {
                (Op::Select, own) => of(own[0].where_cond(compared(own[1]), compared(own[2])))?,
                _ => extremes(x, varies)?,
            }
        }
        _ if read.is_none_or(DType::is_float) => extremes(x, varies)?,
        (Op::Cast, &[a]) if dtype == DType::I64 || a.dtype() == DType::Bool => of(a)?,
        (Op::Select, &[holds, a, b]) => {
            let ([always, ever], [a, b]) = (of(holds)?.map(|own| own.ne(0)), [of(a)?, of(b)?]);
            let either = [a[0].minimum(b[0]), a[1].maximum(b[1])];
            [0, 1].map(|end| always.where_cond(a[end], ever.where_cond(either[end], b[end])))
        }
        (Op::Unary(UnaryOp::Not), &[a]) if dtype == DType::Bool => {
            let [least, most] = of(a)?;
            [1 - most, 1 - least]
        }
        (Op::Unary(UnaryOp::Abs), &[a]) if dtype == DType::I64 => {
            let [least, most] = of(a)?;
            unless_wrapping(
                [least.maximum(-most).maximum(0), most.maximum(-least)],
                &[[least, most]],
            )
        }
        (Op::Binary(op), &[a, b]) => {
            let is_covered = match op {
                Lt | Le | Eq | Ne | Min | Max => true,
                And | Or => dtype == DType::Bool,
                _ => matches!(op, Add | Sub) && dtype == DType::I64,
            };
            if !is_covered {
                return extremes(x, varies);
            }
            let [a, b] = [of(a)?, of(b)?];
            let equal = || [a[1].le(b[0]) & b[1].le(a[0]), a[0].le(b[1]) & b[0].le(a[1])];
            match op {
                And | Min => [0, 1].map(|end| a[end].minimum(b[end])),
                Or | Max => [0, 1].map(|end| a[end].maximum(b[end])),
                Lt => flags([a[1].lt(b[0]), a[0].lt(b[1])]),
                Le => flags([a[1].le(b[0]), a[0].le(b[1])]),
                Eq => flags(equal()),
                Ne => flags([!equal()[1], !equal()[0]]),
                Add => unless_wrapping([a[0] + b[0], a[1] + b[1]], &[a, b]),
                _ => unless_wrapping([a[0] - b[1], a[1] - b[0]], &[a, b]),
            }
        }
        _ => extremes(x, varies)?,
    })
}

/// `result`, or no bounds at all where `operands` are so large that it may have wrapped.
fn unless_wrapping([least, most]: [Tensor; 2], operands: &[[Tensor; 2]]) -> [Tensor; 2] {
    operands.iter().fold([least, most], |[least, most], own| {
        let is_safe = own[0].gt(-SAFE) & own[1].lt(SAFE);
        [is_safe.where_cond(least, i64::MIN), is_safe.where_cond(most, i64::MAX)]
    })
}

/// The elementwise operation that `x` shows, if it does, and its operands seen through the same views.
fn operation(x: Tensor) -> Outcome<(Op, Vec<Tensor>)> {
    let node = recorded(x.id()?);
    if !node.op.is_simple_view() {
        let inputs = node.inputs.iter().filter(|_| node.op.is_elementwise());
        return Ok((node.op.clone(), inputs.map(|&input| tensor_at(input)).collect()));
    }
    let (op, operands) = operation(tensor_at(node.inputs[0]))?;
    let viewed = |own: Tensor| emit(node.op.clone(), &[own], own.dtype(), &node.shape);
    Ok((op, operands.into_iter().map(viewed).collect()))
}

fn varying_axes(x: Tensor) -> Outcome<[bool; 4]> {
    let (id, point) = (x.id()?, probe(&x.sizes()?, false));
    Ok(with(|recorder| {
        let mut sources = ingredients(&recorder.graph, id, point, &|_| true);
        sources.retain(|&(id, _)| {
            let op = &recorder.graph.nodes[id].op;
            !op.is_elementwise() && !matches!(op, Op::Const(_) | Op::Size(_))
        });
        [0, 1, 2, 3].map(|axis| sources.iter().any(|own| own.1.uses(Var::Probe(axis))))
    }))
}

/// The least and the greatest element of each tile. An axis along which nothing varies has size one.
fn extremes(mut x: Tensor, varies: [bool; 4]) -> Outcome<[Tensor; 2]> {
    let (id, shape) = (x.id()?, x.sizes()?);
    let (base, flat) = with(|recorder| follow(&recorder.graph, id, probe(&shape, false)));
    let is_position = |&axis: &usize| {
        recorded(base).op == Op::Iota && flat == Expr::var(Var::Probe(axis as u32), shape[axis])
    };
    if let Some(axis) = (2..4).find(is_position) {
        let mut along = [Expr::ONE; 4];
        along[axis] = shape[axis].div_ceil(MASK_TILE);
        let first = Tensor::arange(along[axis]).reshaped(&along) * MASK_TILE;
        return Ok([first, first + (MASK_TILE - 1)]);
    }
    for axis in (0..4).filter(|&axis| !varies[axis]) {
        x = x.sliced(axis, Expr::ZERO, Expr::ONE);
    }
    let mut tiled = x.sizes()?[..2].to_vec();
    for axis in 2..4 {
        let tiles = shape[axis].div_ceil(MASK_TILE);
        if varies[axis] && tiles * MASK_TILE != shape[axis] {
            // Indices are clamped, so the last tile is filled up with its last element.
            x = x.taken(axis, Tensor::arange(tiles * MASK_TILE))?;
        }
        tiled.extend(if varies[axis] { [tiles, MASK_TILE.into()] } else { [Expr::ONE; 2] });
    }
    let (x, result) = (x.reshaped(&tiled), [0, 1, 2, 4].map(|axis| tiled[axis]));
    let extreme = |op| Ok(x.reduced(op, &[3, 5])?.reshaped(&result));
    Ok([extreme(ReduceOp::Min)?, extreme(ReduceOp::Max)?])
}
