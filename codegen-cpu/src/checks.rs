//! A scatter of single elements compares each index with its bound anyway. So it takes over the check
//! of those indices, which would read them all once more.

use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::{Access, Kernel, Scalar, Skeleton, SparseCall, Store};
use tensorweld_ir::plan::{Call, Location, Plan, Wave};
use tensorweld_ir::{DType, Expr, Var};

use crate::packing::Variant;
use crate::scatter::is_column;

/// The i64s at the start of a buffer, which should be below a bound.
#[derive(PartialEq)]
struct Indices {
    location: Location,
    count: Expr,
    bound: Expr,
}

/// A check may be made as soon as its indices are there.
pub fn absorb(variants: &mut Vec<Variant>, plan: Plan<Wave>) -> Plan<Wave> {
    plan.map_steps(|mut waves| {
        for last in 0..waves.len() {
            for place in (0..waves[last].len()).rev() {
                let own = &waves[last][place];
                let Some((check, indices)) = checked(&variants[own.kernel].kernel, own) else {
                    continue;
                };
                let writes = |call: &Call| {
                    let mut bound = variants[call.kernel].kernel.bindings.iter().zip(&call.buffers);
                    bound.any(|(own, &at)| own.access != Access::Read && at == indices.location)
                };
                let since =
                    waves[..=last].iter_mut().rev().take_while(|wave| !wave.iter().any(writes));
                let taker = since.flatten().find(|call| {
                    let Variant { kernel, check, .. } = &variants[call.kernel];
                    check.is_none() && scattered(kernel, call).as_ref() == Some(&indices)
                });
                let Some(taker) = taker else { continue };
                variants.push(Variant { check: Some(check), ..variants[taker.kernel].clone() });
                taker.kernel = variants.len() - 1;
                waves[last].remove(place);
            }
        }
        waves
    })
}

fn checked(kernel: &Kernel, call: &Call) -> Option<(u32, Indices)> {
    let &[Store::Check { check, index, bound }] = &kernel.stores[..] else { return None };
    let Scalar::Load { buffer, offset, guard } = kernel.op(index) else { return None };
    let point = Expr::var(Var::Row, kernel.rows) * kernel.cols + Expr::var(Var::Col, kernel.cols);
    let is_whole = *offset == point && guard.is_empty() && kernel.dtype(index) == DType::I64;
    let (location, count) = (call.buffers[*buffer], kernel.rows * kernel.cols);
    is_whole.then_some((check, Indices { location, count, bound }))
}

fn scattered(kernel: &Kernel, call: &Call) -> Option<Indices> {
    let (buffer, count, bound) = match &kernel.skeleton {
        Skeleton::Scatter(own) if is_column(own) => {
            let (shape, index) = (own.shape, &own.index);
            let start = Expr::var(Var::Batch, shape.batch) * shape.count;
            let is_dense = index.offset == start && index.strides == [Expr::ONE];
            is_dense.then_some((index.buffer, shape.batch * shape.count, shape.slots))?
        }
        Skeleton::Sparse(SparseCall { shape, operands, .. })
            if matches!(shape.op, Sparse::Overwrite | Sparse::Count | Sparse::Last) =>
        {
            (operands[0], shape.rows * shape.length, shape.count)
        }
        _ => return None,
    };
    Some(Indices { location: call.buffers[buffer], count, bound })
}
