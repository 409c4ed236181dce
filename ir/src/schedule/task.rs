//! Describes the kernel of each group that stores anything.

use std::collections::BTreeSet;

use super::body::Builder;
use super::group::{GroupId, Groups, Kind};
use super::index::{Lines, attention_shape, bases, product, uses};
use super::layout::{Demand, Layout};
use super::twins::twin;
use super::vector::is_transposed;
use crate::graph::{NodeId, Op};
use crate::kernel::{
    Access, Addend, Attention, AttentionGradients, Binding, Kernel, Matmul, Product, Scalar,
    Scatter, Skeleton, Store, Strided,
};
use crate::plan::Cost;
use crate::{Atom, DType, Expr, Var};

/// A kernel with what it is called on.
pub(super) struct Task {
    pub kernel: Kernel,
    /// For each binding, its buffer and how many bytes into it the binding starts.
    pub buffers: Vec<(usize, Expr)>,
    pub immediates: Vec<i64>,
    pub cost: Cost,
    /// The tasks that compute what it loads.
    pub producers: BTreeSet<usize>,
    /// The states whose values from before the call it reads.
    pub states_read: BTreeSet<usize>,
    /// Those of them that it reads anywhere but where the same point stores.
    pub states_roamed: BTreeSet<usize>,
    /// It averages its one buffer over the ranks, and its kernel does nothing.
    pub is_average: bool,
}

pub(super) fn describe(layout: &mut Layout, groups: &Groups) -> Vec<Task> {
    let uses = uses(&layout.graph);
    let is_effect = |layout: &Layout, id: NodeId| {
        layout.placements[id].is_some() || matches!(layout.graph.nodes[id].op, Op::Check { .. })
    };
    let live: Vec<GroupId> = (0..groups.all.len())
        .filter(|&group| groups.all[group].members.iter().any(|&id| is_effect(layout, id)))
        .collect();
    let mut tasks = Vec::new();
    for &group in &live {
        let members = groups.all[group].members.iter().copied();
        let effects: Vec<NodeId> = members.filter(|&id| is_effect(layout, id)).collect();
        let spare = spare_buffers(layout, effects[0]);
        let describer =
            Describer { layout, groups, group, uses: &uses, effects, spare, live: &live };
        tasks.push(describer.best_task());
    }
    tasks
}

/// Buffers for what attention writes whether or not it is used: its extras, then its scratch.
fn spare_buffers(layout: &mut Layout, id: NodeId) -> Vec<usize> {
    let node = layout.graph.nodes[id].clone();
    let lse = || (Expr::product(&node.shape[..3]), DType::F32);
    let keys = || {
        let keys = layout.graph.nodes[node.inputs[1]].shape[2];
        (node.shape[0] * node.shape[1] * keys * node.shape[3], node.dtype)
    };
    let wanted = match node.op {
        Op::Attention { .. } => vec![lse()],
        Op::AttentionGrad { .. } => vec![keys(), keys(), lse()],
        _ => Vec::new(),
    };
    wanted.into_iter().map(|(count, dtype)| layout.scratch(count, dtype)).collect()
}

/// The skeleton of a matmul node, but for the values of an unpacked operand. `bind` gives the
/// binding of a node in memory.
pub(super) fn matmul_skeleton(
    layout: &Layout,
    id: NodeId,
    twin: Option<NodeId>,
    bind: &mut dyn FnMut(NodeId) -> usize,
) -> Option<Matmul> {
    let node = &layout.graph.nodes[id];
    let Op::Matmul { .. } = node.op else { return None };
    let (product, left) = (product(&layout.graph, id), node.inputs[0]);
    let gathered =
        layout.strided(left, Demand::Matrices).map_or_else(|| layout.gathered(left), |_| None);
    let a = match &gathered {
        Some((base, strides, _)) => {
            Strided { buffer: bind(*base), offset: Expr::ZERO, strides: strides.to_vec() }
        }
        None => strided(layout, left, Demand::Matrices, bind),
    };
    let mut right = |id: NodeId| match layout.graph.nodes[id].inputs[1] {
        operand if !layout.unpacks(id) => strided(layout, operand, Demand::Matrices, bind),
        operand if is_transposed(&layout.graph, operand) => {
            Strided { buffer: 0, offset: Expr::ZERO, strides: vec![Expr::ONE, product.k] }
        }
        _ => Strided { buffer: 0, offset: Expr::ZERO, strides: vec![product.n, Expr::ONE] },
    };
    let (b, twin) = (right(id), twin.map(right));
    let addend = |pair: &[NodeId]| {
        let [a, b] = [0, 1].map(|side| strided(layout, pair[side], Demand::Matrices, bind));
        Addend { k: layout.graph.nodes[pair[0]].shape[2], a, b }
    };
    let addends = node.inputs[2..].chunks(2).map(addend).collect();
    let gathered = gathered.map(|(.., runs)| runs);
    Some(Matmul { product, a, b, twin, gathered, unpacked: Vec::new(), addends })
}

fn strided(
    layout: &Layout,
    id: NodeId,
    demand: Demand,
    bind: &mut dyn FnMut(NodeId) -> usize,
) -> Strided {
    let (base, offset, strides) = layout.strided(id, demand).expect("operands have been placed");
    Strided { buffer: bind(base), offset, strides }
}

struct Describer<'a> {
    layout: &'a Layout,
    groups: &'a Groups<'a>,
    group: GroupId,
    uses: &'a [usize],
    /// The members that are stored or checked.
    effects: Vec<NodeId>,
    spare: Vec<usize>,
    /// The group of each task.
    live: &'a [GroupId],
}

impl Describer<'_> {
    fn best_task(&self) -> Task {
        let space = self.groups.all[self.group].space;
        let flat = match space.kind {
            Kind::Row(lines) => return self.task(lines),
            Kind::Epilogue(anchor) => {
                return self.task(Lines::of(&self.layout.graph.nodes[anchor].shape, 2, 3));
            }
            Kind::Alone(anchor) if self.layout.graph.nodes[anchor].op == Op::AllReduce => {
                return self.average(anchor);
            }
            Kind::Map | Kind::Alone(_) => self.task(Lines::rows(Expr::ONE, space.points)),
        };
        // A map is folded into rows where that takes divisions out of its inner loop.
        let mut widths = column_divisors(&flat.kernel);
        widths.sort_by_key(|&width| (-width.typical(), width));
        widths.dedup();
        let folded = widths
            .into_iter()
            .filter_map(|cols| Some(self.task(Lines::rows(space.points.exact_div(cols)?, cols))));
        let best = folded.fold(None, |best: Option<Task>, task| match best {
            Some(best) if awkwardness(&best) <= awkwardness(&task) => Some(best),
            _ => Some(task),
        });
        best.filter(|best| awkwardness(best) < awkwardness(&flat)).unwrap_or(flat)
    }

    fn average(&self, id: NodeId) -> Task {
        let (graph, node) = (&self.layout.graph, &self.layout.graph.nodes[id]);
        let buffer = self.layout.placements[id].as_ref().expect("an average is in memory").buffer;
        let kernel = Kernel {
            name: "all_reduce".into(),
            skeleton: Skeleton::Map,
            rows: Expr::ONE,
            cols: node.count(),
            strips: Expr::ZERO,
            bindings: vec![Binding { dtype: node.dtype, access: Access::Write, is_steady: false }],
            body: Vec::new(),
            stores: Vec::new(),
            wide: true,
        };
        Task {
            kernel,
            buffers: vec![(buffer, Expr::ZERO)],
            immediates: Vec::new(),
            cost: Cost { bytes: node.count() * 8, sites: vec![node.site.0], ..Cost::NONE },
            producers: self.producers(graph.nodes[id].inputs[0]).collect(),
            states_read: BTreeSet::new(),
            states_roamed: BTreeSet::new(),
            is_average: true,
        }
    }

    /// The tasks that compute a node in memory.
    fn producers(&self, id: NodeId) -> impl Iterator<Item = usize> {
        let homes =
            bases(&self.layout.graph, id).into_iter().filter_map(|id| self.groups.homes[id]);
        homes.filter_map(|home| self.live.binary_search(&home).ok())
    }

    fn task(&self, lines: Lines) -> Task {
        let (graph, space) = (&self.layout.graph, self.groups.all[self.group].space);
        let mut builder =
            Builder::new(self.layout, self.groups, self.group, self.uses, lines.point());
        let skeleton = self.skeleton(&mut builder, lines);
        let operands: Vec<NodeId> = builder.loads.keys().copied().collect();
        let (mut stores, mut strips) = (Vec::new(), Expr::ZERO);
        let has_body =
            !matches!(skeleton, Skeleton::Attention(_) | Skeleton::AttentionBackward(..));
        for &id in self.effects.iter().filter(|_| has_body) {
            let (node, point) = (&graph.nodes[id], builder.point);
            stores.push(match node.op {
                Op::Check { check, bound } => {
                    Store::Check { check, index: builder.value(node.inputs[0], point), bound }
                }
                Op::StripSums => {
                    strips = node.shape[0];
                    let value = builder.value(node.inputs[0], point);
                    Store::ColumnSum { buffer: builder.address(id, Expr::ZERO, true).0, value }
                }
                _ if node.count() == space.points => {
                    let value = builder.value(id, point);
                    let (buffer, offset) = builder.address(id, point, true);
                    Store::Point { buffer, offset, value }
                }
                _ => {
                    let value = builder.value(id, lines.row());
                    let (buffer, offset) = builder.address(id, lines.row(), true);
                    Store::Row { buffer, offset, value }
                }
            });
        }

        let [mut producers, mut states_read, mut states_roamed] = [const { BTreeSet::new() }; 3];
        let (mut bytes, mut largest) = (Expr::ZERO, space.points.range().1);
        for &id in builder.loads.keys().chain(&self.effects) {
            let node = &graph.nodes[id];
            let is_sparse =
                !operands.contains(&id) && node.count().typical() > space.points.typical();
            if let Some(placement) = &self.layout.placements[id] {
                let count = if is_sparse { space.points } else { node.count() };
                bytes = bytes + count * node.dtype.size() as i64;
                let reach = placement.shape.iter().zip(&placement.strides);
                let end =
                    reach.map(|(&size, &stride)| (size * stride + placement.offset).range().1);
                largest = end.fold(largest, i64::max);
            }
        }
        for (&id, offsets) in &builder.loads {
            producers.extend(self.producers(id));
            if let Op::Read(state) = graph.nodes[id].op {
                let own = (builder.placement(id).buffer, Expr::ZERO);
                let is_stored_at = |at: &Expr| {
                    stores.iter().any(|store| match *store {
                        Store::Point { buffer, offset, .. } | Store::Row { buffer, offset, .. } => {
                            builder.buffers[buffer] == own && offset == *at
                        }
                        _ => false,
                    })
                };
                states_read.insert(state);
                let slides =
                    builder.body.iter().any(|value| matches!(value.op, Scalar::Shifted(..)));
                if operands.contains(&id) || slides || !offsets.iter().all(is_stored_at) {
                    states_roamed.insert(state);
                }
            }
        }
        let unpacked = if let Skeleton::Matmul(own) = &skeleton { &own.unpacked[..] } else { &[] };
        let indices = builder.body.iter().chain(unpacked).flat_map(|value| value.op.expressions());
        largest = indices.fold(largest, |most, e| most.max(e.range().1).max(-e.range().0));
        builder.sites.extend(self.effects.iter().map(|&id| graph.nodes[id].site.0));
        let sites = builder.sites.into_iter().collect();
        let cost = Cost { bytes, flops: flops(&skeleton), sites, ..Cost::NONE };
        let mut kernel = Kernel {
            name: String::new(),
            skeleton,
            rows: lines.count(),
            cols: lines.length,
            strips,
            bindings: builder.bindings,
            body: builder.body,
            stores,
            // Generators may step a tile past the end, so 32 bits need room to spare.
            wide: largest > i64::from(i32::MAX) - (1 << 26),
        };
        kernel.name = name(&kernel);
        let (buffers, immediates) = (builder.buffers, builder.immediates);
        Task {
            kernel,
            buffers,
            immediates,
            cost,
            producers,
            states_read,
            states_roamed,
            is_average: false,
        }
    }

    fn skeleton(&self, builder: &mut Builder, lines: Lines) -> Skeleton {
        let layout = self.layout;
        let anchor = match self.groups.all[self.group].space.kind {
            Kind::Map => return Skeleton::Map,
            Kind::Row(_) => return Skeleton::Row { across: lines.is_across() },
            Kind::Epilogue(anchor) | Kind::Alone(anchor) => anchor,
        };
        let node = &layout.graph.nodes[anchor];
        let mut read = |id: NodeId| {
            builder.loads.entry(id).or_default();
            builder.bind(
                builder.placement(id).buffer,
                Expr::ZERO,
                layout.graph.nodes[id].dtype,
                false,
            )
        };
        if node.op == Op::ScatterAdd {
            let [source, index] =
                [0, 1].map(|i| strided(layout, node.inputs[i], Demand::Any, &mut read));
            let count = layout.graph.nodes[node.inputs[1]].shape[1];
            let (batch, slots) = (node.shape[0], node.shape[1]);
            return Skeleton::Scatter(Scatter { batch, slots, count, index, source });
        }
        let Some(shape) = attention_shape(&layout.graph, anchor) else {
            let twin = twin(&layout.graph, &self.groups.all[self.group]);
            let Some(mut matmul) = matmul_skeleton(layout, anchor, twin, &mut read) else {
                return Skeleton::Map;
            };
            if layout.unpacks(anchor) {
                let [k, n] = matmul.unpacked_at();
                matmul.unpacked = builder.apart(node.inputs[1], k * matmul.product.n + n);
            }
            return Skeleton::Matmul(matmul);
        };
        let [q, k, v] =
            [0, 1, 2].map(|i| strided(layout, node.inputs[i], Demand::Heads, &mut read));
        let limit = node
            .inputs
            .get(node.inputs.len() / 3 * 3)
            .map(|&id| strided(layout, id, Demand::Any, &mut read));
        let given = node.inputs.get(4).map(|&lse| {
            let [out, d_out] =
                [3, 5].map(|i| strided(layout, node.inputs[i], Demand::Heads, &mut read));
            (out, d_out, read(lse))
        });

        let extra = |number| {
            self.effects.iter().find(|&&id| layout.graph.nodes[id].op == Op::Extra(number))
        };
        let mut write = |buffer: usize, dtype| builder.bind(buffer, Expr::ZERO, dtype, true);
        let buffer_of = |id: NodeId| layout.placements[id].as_ref().map_or(0, |own| own.buffer);
        let mut result =
            |id| strided(layout, id, Demand::Heads, &mut |id| write(buffer_of(id), node.dtype));
        let first = result(anchor);
        let Some((out, d_out, lse)) = given else {
            let lse = write(extra(0).map_or(self.spare[0], |&id| buffer_of(id)), DType::F32);
            return Skeleton::Attention(Attention { shape, q, k, v, out: first, lse, limit });
        };
        let [dk, dv] = [0, 1].map(|number| (number, extra(number).map(|&id| result(id))));
        let [dk, dv] = [dk, dv].map(|(number, used)| {
            used.unwrap_or_else(|| {
                let head = shape.keys * shape.width;
                let strides = vec![head * shape.heads, head, shape.width.into(), Expr::ONE];
                Strided {
                    buffer: write(self.spare[number], node.dtype),
                    offset: Expr::ZERO,
                    strides,
                }
            })
        });
        let scratch = write(self.spare[2], DType::F32);
        let gradients = AttentionGradients { d_out, dq: first, dk, dv, scratch };
        Skeleton::AttentionBackward(
            Attention { shape, q, k, v, out, lse, limit },
            Box::new(gradients),
        )
    }
}

/// What the kernel divides its column by.
fn column_divisors(kernel: &Kernel) -> Vec<Expr> {
    let stored = kernel.stores.iter().filter_map(|store| match store {
        Store::Point { offset, .. } => Some(*offset),
        _ => None,
    });
    let mut pending: Vec<Expr> =
        kernel.body.iter().flat_map(|value| value.op.expressions()).chain(stored).collect();
    let mut divisors = Vec::new();
    while let Some(e) = pending.pop() {
        for atom in e.terms().into_iter().flat_map(|term| term.atoms) {
            if let Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) = atom
                && dividend.uses(Var::Col)
            {
                divisors.push(divisor);
                pending.push(dividend);
            }
        }
    }
    divisors
}

/// Lower is better: rows too short for vectors, then divisions in the inner loop.
fn awkwardness(task: &Task) -> (bool, usize) {
    const SHORTEST_ROW: i64 = 32;
    let Kernel { rows, cols, .. } = task.kernel;
    (cols.typical() < SHORTEST_ROW.min(rows.typical()), column_divisors(&task.kernel).len())
}

fn flops(skeleton: &Skeleton) -> Expr {
    let (shape, products) = match skeleton {
        Skeleton::Matmul(matmul) => {
            let Product { batch, m, n, k, .. } = matmul.whole();
            return batch * m * n * k * 2;
        }
        Skeleton::Attention(attention) => (attention.shape, 2),
        Skeleton::AttentionBackward(attention, _) => (attention.shape, 5),
        _ => return Expr::ZERO,
    };
    let per_score = products * shape.width * if shape.causal { 1 } else { 2 };
    shape.batch * shape.heads * shape.queries * shape.keys * per_score
}

/// The skeleton and the first few operations that tell kernels apart.
fn name(kernel: &Kernel) -> String {
    let mut words = vec![
        match kernel.skeleton {
            Skeleton::Map => "map",
            Skeleton::Row { across: false } => "row",
            Skeleton::Row { across: true } => "column",
            Skeleton::Matmul(_) => "matmul",
            Skeleton::Scatter(_) => "scatter",
            Skeleton::Attention(_) => "attention",
            Skeleton::AttentionBackward(..) => "attention_backward",
        }
        .to_owned(),
    ];
    let operations = kernel.body.iter().filter_map(|value| match &value.op {
        Scalar::Unary(op, _) if *op != crate::UnaryOp::Neg => Some(format!("{op:?}")),
        Scalar::RowReduce(op, _) => Some(format!("{op:?}")),
        Scalar::Random(..) => Some("random".into()),
        Scalar::Position { .. } => Some("gather".into()),
        _ => None,
    });
    let effects = kernel.stores.iter().filter_map(|store| match store {
        Store::ColumnSum { .. } => Some("strips".into()),
        Store::Check { .. } => Some("check".into()),
        _ => None,
    });
    for word in operations.chain(effects).map(|word: String| word.to_lowercase()) {
        if words.len() < 5 && !words.contains(&word) {
            words.push(word);
        }
    }
    words.join("_")
}
