//! Describes the kernel of each group that stores anything.

use std::collections::BTreeSet;

use super::body::{Builder, Context};
use super::form::{Task, Tasks};
use super::work::{flops, name};
use crate::analysis::{Lines, bases};
use crate::fuse::{Fused, GroupId, Kind};
use crate::graph::{Grouping, NodeId, Op};
use crate::kernel::{Attention, Groups, Kernel, Skeleton, Store};
use crate::layout::{Buffer, Storage};
use crate::plan::Cost;
use crate::{Expr, Var};

/// The new values of `staged` states go to buffers of their own, and the others over the old ones.
pub(super) fn describe(fused: &Fused, staged: &BTreeSet<usize>) -> Tasks {
    let effects = |group: GroupId| {
        fused.groups[group].members.iter().copied().filter(|&id| fused.is_effect(id))
    };
    let live =
        Vec::from_iter((0..fused.groups.len()).filter(|&group| effects(group).next().is_some()));
    let mut buffers = fused.laid.buffers.clone();
    let actual = |(number, buffer): (usize, &Buffer)| match buffer.storage {
        Storage::NewState { state, old } if !staged.contains(&state) => old,
        _ => number,
    };
    let context = Context {
        actual: buffers.iter().enumerate().map(actual).collect(),
        uses: fused.laid.graph.uses(),
        written: fused.laid.graph.writes.iter().map(|&(state, _)| state).collect(),
    };
    let mut tasks = Vec::new();
    for &group in &live {
        let effects = effects(group).collect();
        let describer = Describer {
            fused,
            context: &context,
            group,
            effects,
            live: &live,
            next_buffer: buffers.len(),
        };
        let (task, scratch) = describer.best_task();
        tasks.push(task);
        buffers.extend(scratch);
    }
    Tasks { buffers, tasks }
}

/// A task, and a new buffer if it needs one.
type Described = (Task, Option<Buffer>);

struct Describer<'a> {
    fused: &'a Fused,
    context: &'a Context,
    group: GroupId,
    /// The members that are stored or checked.
    effects: Vec<NodeId>,
    /// The group of each task.
    live: &'a [GroupId],
    next_buffer: usize,
}

impl Describer<'_> {
    fn best_task(&self) -> Described {
        let space = self.fused.groups[self.group].space;
        let flat = match space.kind {
            Kind::Row(lines) | Kind::Scan(_, lines) => return self.task(lines),
            Kind::Matvec(product) => return self.task(Lines::rows(product.n, product.k)),
            Kind::Epilogue(anchor) => {
                let shape = &self
                    .fused
                    .node(anchor + usize::from(self.fused.node(anchor).op.results().is_some()))
                    .shape;
                return self.task(Lines::of(shape, shape.len() - 1, shape.len()));
            }
            Kind::Map | Kind::Alone(_) => self.task(Lines::rows(Expr::ONE, space.points)),
        };
        // A map is folded into rows where that takes divisions out of its inner loop.
        let mut widths = flat.0.kernel.divisors_of(Var::Col);
        widths.sort_by_key(|&width| (-width.at_bounds(), width));
        widths.dedup();
        let folded = widths
            .into_iter()
            .filter_map(|cols| Some(self.task(Lines::rows(space.points.exact_div(cols)?, cols))));
        let best = folded.min_by_key(|(task, _)| awkwardness(&task.kernel));
        best.filter(|(best, _)| awkwardness(&best.kernel) < awkwardness(&flat.0.kernel))
            .unwrap_or(flat)
    }

    fn task(&self, lines: Lines) -> Described {
        let (graph, space) = (&self.fused.laid.graph, self.fused.groups[self.group].space);
        let point = match space.kind {
            Kind::Matvec(_) => space.position(space.points).unwrap_or(Expr::ZERO),
            // A kernel always scans from its first column to its last.
            Kind::Scan(anchor, _) if matches!(&graph.nodes[anchor].op, Op::PrefixScan(scan) if scan.reverse) => {
                lines.point().with(Var::Col, lines.length - 1 - Expr::var(Var::Col, lines.length))
            }
            _ => lines.point(),
        };
        let mut builder =
            Builder::new(self.fused, self.context, self.group, point, self.next_buffer);
        let skeleton = builder.skeleton();
        let is_heavy = matches!(space.kind, Kind::Epilogue(_) | Kind::Alone(_));
        let operands = Vec::from_iter(builder.loads.keys().copied().filter(|_| is_heavy));
        let has_body = !matches!(space.kind, Kind::Alone(_)) || skeleton == Skeleton::Map;
        let stores = self
            .effects
            .iter()
            .filter(|_| has_body)
            .map(|&id| self.store(&mut builder, id, lines))
            .collect();
        let [segments, partials] =
            self.fused.partial_sums(self.group).unwrap_or([Expr::ONE, Expr::ZERO]);
        let mut kernel = Kernel {
            name: String::new(),
            skeleton,
            rows: lines.count(),
            cols: lines.length,
            segments,
            partials,
            bindings: std::mem::take(&mut builder.bindings),
            body: std::mem::take(&mut builder.body),
            stores,
            wide: false,
        };
        (kernel.name, kernel.wide) =
            (name(&kernel), Kernel::is_wide(self.largest_index(&kernel, &builder)));
        let cost = self.cost(&kernel, &builder, &operands);
        let mut task = Task::new(kernel, std::mem::take(&mut builder.buffers), cost);
        for (&id, offsets) in &builder.loads {
            let homes = bases(graph, id).into_iter().filter_map(|id| self.fused.homes[id]);
            task.producers.extend(homes.filter_map(|home| self.live.binary_search(&home).ok()));
            let Op::Read(state) = graph.nodes[id].op else { continue };
            let own = (builder.buffer_of(id), Expr::ZERO);
            let is_stored_at = |&at: &Expr| {
                let mut stores = task.kernel.stores.iter();
                stores.any(|store| {
                    store.offset() == Some(at)
                        && store.buffer().is_some_and(|to| task.buffers[to] == own)
                })
            };
            // Each piece of a line reads the first carries, and one of them stores the last.
            let is_shared = matches!(&task.kernel.skeleton, Skeleton::Scan(own) if own.parts.is_some())
                && offsets.iter().any(|at| !at.uses(Var::Col));
            let is_displaced = operands.contains(&id)
                || task.kernel.slides()
                || is_shared
                || !offsets.iter().all(is_stored_at);
            task.states_read.insert(state);
            task.states_displaced.extend(is_displaced.then_some(state));
        }
        (Task { immediates: builder.immediates, ..task }, builder.scratch)
    }

    fn store(&self, builder: &mut Builder, id: NodeId, lines: Lines) -> Store {
        let (node, point, space) = (self.fused.node(id), builder.point, builder.space());
        match node.op {
            Op::Check { check, bound } => {
                Store::Check { check, index: builder.value(node.inputs[0], point), bound }
            }
            Op::PartialSums => {
                let value = builder.value(node.inputs[0], point);
                Store::ColumnSum { buffer: builder.bind_node(id, true), value }
            }
            _ => {
                let is_point = node.count() == space.points;
                let flat = if is_point { point } else { lines.row() };
                let value = builder.value(id, flat);
                let (buffer, offset) = builder.address(id, flat, true);
                if is_point && !matches!(space.kind, Kind::Matvec(_)) {
                    Store::Point { buffer, offset, value }
                } else {
                    Store::Row { buffer, offset, value }
                }
            }
        }
    }

    /// The nodes in memory that the kernel loads or stores.
    fn touched<'b>(&'b self, builder: &'b Builder) -> impl Iterator<Item = NodeId> {
        builder.loads.keys().chain(&self.effects).copied().filter(|&id| self.fused.is_stored(id))
    }

    fn largest_index(&self, kernel: &Kernel, builder: &Builder) -> i64 {
        let placements =
            self.touched(builder).filter_map(|id| self.fused.laid.placements[id].as_ref());
        let ends = placements.flat_map(|own| {
            own.shape.iter().zip(&own.strides).map(|(&size, &stride)| size * stride + own.offset)
        });
        let maps = kernel.modifiers().into_iter().map(|own| own.1).chain(kernel.unpacker());
        let maps = maps.chain(kernel.source());
        let inlined = maps.flat_map(|map| Vec::from_iter(map.expressions()));
        let all =
            ends.chain(kernel.expressions()).chain(inlined).chain([kernel.rows * kernel.cols]);
        all.fold(0, |most, e| most.max(e.range().1).max(e.range().0.saturating_neg()))
    }

    /// The bytes of a cache's pages, less those that attention's tables have room for.
    fn unread_pages(&self, kernel: &Kernel) -> Expr {
        let (Skeleton::Attention(Attention { shape, .. }), Kind::Alone(anchor)) =
            (&kernel.skeleton, self.fused.groups[self.group].space.kind)
        else {
            return Expr::ZERO;
        };
        let keys = &self.fused.node(self.fused.node(anchor).inputs[1]).shape;
        let per_slot =
            shape.kv_heads * (shape.width + shape.value_width) * shape.dtype.size() as i64;
        (keys[0] * keys[2] - shape.batch * shape.keys) * per_slot
    }

    /// The bytes of a stack's matrices beyond one for each block of rows, which no routing can choose.
    fn unread_matrices(&self, kernel: &Kernel, builder: &Builder) -> Expr {
        let (Skeleton::Matmul(matmul), Kind::Epilogue(anchor)) =
            (&kernel.skeleton, self.fused.groups[self.group].space.kind)
        else {
            return Expr::ZERO;
        };
        let Some(Groups { grouping: Grouping::Rows, matrices, .. }) = matmul.groups else {
            return Expr::ZERO;
        };
        // These are the matrices themselves, or their codes and scales.
        let (graph, mut pending) =
            (&self.fused.laid.graph, vec![self.fused.node(anchor).inputs[1]]);
        let mut each = Expr::ZERO;
        while let Some(id) = pending.pop() {
            match builder.loads.contains_key(&id) {
                true => {
                    each = each + graph.nodes[id].bytes().exact_div(matrices).unwrap_or(Expr::ZERO)
                }
                false => pending.extend(&graph.nodes[id].inputs),
            }
        }
        each * (matrices - matrices.least(matmul.product.batch))
    }

    /// `operands` are the skeleton's, which it reads whole.
    fn cost(&self, kernel: &Kernel, builder: &Builder, operands: &[NodeId]) -> Cost {
        let visited = match kernel.skeleton {
            Skeleton::Matvec { vectors } => kernel.rows * kernel.cols * vectors,
            _ => kernel.rows * kernel.cols,
        };
        let bytes = self.touched(builder).fold(Expr::ZERO, |bytes, id| {
            let node = self.fused.node(id);
            let is_whole = operands.contains(&id)
                || kernel.stores.is_empty()
                || node.count().at_bounds() <= visited.at_bounds();
            bytes + if is_whole { node.bytes() } else { visited * node.dtype.size() as i64 }
        });
        let bytes = bytes - self.unread_pages(kernel) - self.unread_matrices(kernel, builder);
        let mut sites = builder.sites.clone();
        sites.extend(self.effects.iter().map(|&id| self.fused.node(id).site.0));
        let (flops, precision) = flops(kernel);
        Cost { bytes, flops, precision, sites: sites.into_iter().collect(), ..Cost::NONE }
    }
}

/// Lower is better: rows too short for vectors, then divisions in the inner loop.
fn awkwardness(kernel: &Kernel) -> (bool, usize) {
    const SHORTEST_ROW: i64 = 32;
    (
        kernel.cols.at_bounds() < SHORTEST_ROW.min(kernel.rows.at_bounds()),
        kernel.divisors_of(Var::Col).len(),
    )
}
