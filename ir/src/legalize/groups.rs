//! Joins a convolution's small groups, which would fill neither a tile nor a run of memory.
//!
//! Neighbouring groups become one, whose filters are zero between channels of different groups.

use crate::analysis::{product, under_windows};
use crate::graph::{Graph, NodeId, Op};
use crate::kernel::Product;
use crate::record::{Outcome, emit, replacing};
use crate::target::{Problem, Target};
use crate::{DType, Expr, Tensor};

/// A joined group has at most this many channels.
const WIDEST: i64 = 64;

/// A product whose left operand is `[groups, places, taps × channels]`, or its transpose.
#[derive(Clone, Copy)]
struct Grouped {
    product: Product,
    /// In each group.
    channels: i64,
    is_transposed: bool,
}

pub(super) fn join_groups(graph: &Graph, target: &dyn Target) -> Graph {
    let count = |id| Grouped::of(graph, id).and_then(|own| Some((own, own.best_count(target)?)));
    if graph.ids().all(|id| count(id).is_none()) {
        return graph.clone();
    }
    replacing(graph, |id, inputs| {
        count(id).map(|(own, count)| own.joined(inputs, count)).transpose()
    })
}

impl Grouped {
    fn of(graph: &Graph, id: NodeId) -> Option<Grouped> {
        let (Op::Matmul { .. }, &[left, _]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..])
        else {
            return None;
        };
        let input = |id: NodeId| graph.nodes[id].inputs.first().copied();
        let is_transposed =
            matches!(&graph.nodes[left].op, Op::Permute(axes) if axes == &[0, 2, 1]);
        let patches = if is_transposed { input(left)? } else { left };
        let windows =
            &graph.nodes[input(patches).filter(|_| graph.nodes[patches].op == Op::Reshape)?];
        let (product, image) = (product(graph, id), &graph.nodes[under_windows(graph, left)?]);
        let channels = image.shape.get(1)?.exact_div(product.batch)?;
        // One channel leaves no axis behind.
        let is_innermost = channels == Expr::ONE || windows.shape.last() == Some(&channels);
        let depth = if is_transposed { product.m } else { product.k };
        depth.exact_div(channels)?;
        let channels = channels.as_const().filter(|&channels| channels > 0 && is_innermost)?;
        Some(Grouped { product, channels, is_transposed })
    }

    /// How many groups to join, if more than one.
    fn best_count(self, target: &dyn Target) -> Option<i64> {
        let run = target.device().alignment? / self.product.dtype.size() as i64;
        let groups = self.product.batch.as_const()?;
        let counts = (1..=(WIDEST / self.channels).min(groups))
            .filter(|&count| groups % count == 0 && count * self.channels % run == 0);
        let timed = counts.filter_map(|count| {
            let Product { m, n, k, .. } = self.product;
            let (m, k) = if self.is_transposed { (m * count, k) } else { (m, k * count) };
            let joined =
                Product { batch: (groups / count).into(), m, n: n * count, k, ..self.product };
            Some((target.best(&Problem::Matmul(joined))?.time, count))
        });
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, count)| count).filter(|&count| count > 1)
    }

    fn joined(self, operands: &[Tensor], count: i64) -> Outcome {
        let Product { batch: groups, m, n, k, tf32, .. } = self.product;
        let (batch, count, channels) =
            (groups / count, Expr::from(count), Expr::from(self.channels));
        let (patches, places, depth) =
            if self.is_transposed { (operands[0].t(), k, m) } else { (operands[0], m, k) };
        let (taps, one) = (depth / channels, Expr::ONE);
        let patches =
            patches.reshaped(&[batch, count, places, taps, channels]).permuted(&[0, 2, 3, 1, 4]);
        let patches = patches.reshaped(&[batch, places, depth * count]);
        let multiply = |a: Tensor, b: Tensor| {
            let shape = [batch, a.size(1).expr(), n * count];
            emit(Op::Matmul { tf32, splits: 1 }, &[a, b], DType::F32, &shape)
        };
        if self.is_transposed {
            let right = operands[1].reshaped(&[batch, count, k, n]).permuted(&[0, 2, 1, 3]);
            let all = multiply(patches.t(), right.reshaped(&[batch, k, count * n]));
            // Blocks on the diagonal are evenly spaced, once the last has the same gap after it.
            let blocks = all
                .reshaped(&[batch, taps, count, channels, count, n])
                .permuted(&[0, 1, 3, 2, 4, 5]);
            let blocks = blocks.reshaped(&[batch, depth, count * count, n]).pad(
                2,
                0,
                count.at_bounds(),
                0.0,
            );
            let own =
                blocks.reshaped(&[batch, depth, count, count + 1, n]).sliced(3, Expr::ZERO, one);
            return Ok(own.permuted(&[0, 2, 1, 3, 4]).reshaped(&[groups, m, n]));
        }
        let filters = operands[1]
            .reshaped(&[batch, count, taps, channels, one, n])
            .permuted(&[0, 4, 5, 2, 1, 3]);
        let group = Tensor::arange(count.at_bounds());
        let is_own = group.reshaped(&[count, one, one, one, one]).eq(group.reshaped(&[count, one]));
        let filters = is_own.where_cond(filters, 0.0).reshaped(&[batch, count * n, k * count]);
        let all = multiply(patches, filters.t()).reshaped(&[batch, m, count, n]);
        Ok(all.permuted(&[0, 2, 1, 3]).reshaped(&[groups, m, n]))
    }
}
