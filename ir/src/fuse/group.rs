//! Gives each computed value a home: the earliest kernel that has its operands at hand.

use rustc_hash::FxHashSet;

use super::column_sums::{column_sum, sum_by_parts};
use super::form::{Fused, Group, GroupId, Kind, Space};
use super::pairs::can_pair;
use crate::Expr;
use crate::analysis::{lines_of, product};
use crate::graph::{Graph, NodeId, Op};
use crate::layout::LaidOut;
use crate::target::{Problem, Target};

/// The most nodes in one kernel, which keeps compilers downstream within their time and stack.
const MOST_MEMBERS: usize = 1024;
/// One thread does a kernel of one point. So the readers of a scalar that has more than this, such as
/// each parameter's bias correction, stay apart from it and run side by side.
const MOST_READERS_IN_TURN: usize = 3;

pub fn group(laid: &LaidOut, target: &dyn Target) -> Fused {
    let mut fused =
        Fused { laid: laid.emptied(), groups: Vec::new(), homes: Vec::new(), reach: Vec::new() };
    let mut moved = vec![0; laid.graph.nodes.len()];
    let (users, mut shared) = (laid.graph.users(), FxHashSet::default());
    for old in visiting_order(&laid.graph) {
        let partials = column_sum(&laid.graph, old).and_then(|lines| {
            sum_by_parts(
                &mut fused,
                laid.graph.nodes[old].renumbered(|id| moved[id]),
                lines,
                target,
            )
        });
        moved[old] = match partials {
            Some(rest) => fused.laid.push(rest, laid.placements[old].clone()),
            None => fused.laid.copy_node(laid, old, &moved),
        };
        fused.make_room();
        let readers = users[old].iter().filter(|&&user| laid.graph.nodes[user].op.is_elementwise());
        if laid.graph.nodes[old].count() == Expr::ONE && readers.count() > MOST_READERS_IN_TURN {
            shared.insert(moved[old]);
        }
        give_home(
            &mut fused,
            moved[old],
            laid.graph.nodes.get(old + 1).map(|next| next.count()),
            &shared,
            target,
        );
    }
    fused.laid.finish_copy(laid, &moved);
    fused
}

/// A topological order in which column sums come as late as they can, so that the kernels which
/// could make them exist by then.
fn visiting_order(graph: &Graph) -> Vec<NodeId> {
    let mut phases = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let latest = node.inputs.iter().map(|&input| phases[input]).max().unwrap_or(0);
        phases.push(latest + usize::from(column_sum(graph, id).is_some()));
    }
    let mut order = Vec::from_iter(graph.ids());
    order.sort_by_key(|&id| phases[id]);
    order
}

/// `first_result` is that node's count, for an operation that has results. `shared` are the scalars
/// with many readers.
fn give_home(
    fused: &mut Fused,
    id: NodeId,
    first_result: Option<Expr>,
    shared: &FxHashSet<NodeId>,
    target: &dyn Target,
) {
    let (graph, node) = (&fused.laid.graph, fused.node(id));
    let points = node.op.results().and(first_result).unwrap_or_else(|| node.count());
    let kind = match node.op {
        Op::Input(_) | Op::Read(_) | Op::Update { .. } => return,
        ref op if op.costs_nothing() => return,
        Op::Result(_) => return fused.admit(id, fused.producers(id)[0], 0),
        Op::Matmul { .. } | Op::GroupedMatmul { .. } | Op::Scatter { .. } | Op::Window(_) => {
            Kind::Epilogue(id)
        }
        Op::Matvec => Kind::Matvec(product(graph, id)),
        Op::PrefixScan(_) => {
            let lines = lines_of(graph, id);
            return fused
                .found(id, Space { kind: Kind::Scan(id, lines), ..Space::of_lines(lines) });
        }
        Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::Sparse { .. }
        | Op::Foreign(_)
        | Op::Check { .. }
        | Op::AllReduce => Kind::Alone(id),
        Op::Reduce { .. } => {
            return join(fused, id, Space::of_lines(lines_of(graph, id)), &[], target);
        }
        _ => {
            let avoided =
                node.inputs.iter().filter(|&id| points == Expr::ONE && shared.contains(id));
            let avoided = Vec::from_iter(avoided.filter_map(|&id| fused.homes[id]));
            return join(fused, id, Space { kind: Kind::Map, points }, &avoided, target);
        }
    };
    fused.found(id, Space { kind, points });
}

/// Puts the node with its deepest producer that can take it, and brings the others along.
fn join(fused: &mut Fused, id: NodeId, own: Space, avoided: &[GroupId], target: &dyn Target) {
    let mut producers = fused.producers(id);
    producers.retain(|group| !avoided.contains(group));
    let host = producers.iter().copied().find(|&group| {
        let members = fused.groups[group].members.len() + 1;
        (fused.groups[group].space.joined(own).filter(|_| members <= MOST_MEMBERS))
            .is_some_and(|space| fused.host(id, group, space, target))
    });
    let Some(host) = host else { return fused.found(id, own) };
    for other in producers.into_iter().filter(|&other| other != host) {
        if let Some(space) = merged_space(fused, other, host, target) {
            merge(fused, other, host, space);
        }
    }
}

/// If one kernel can do both `host` and `other`, which that reads: its space.
fn merged_space(
    fused: &Fused,
    other: GroupId,
    host: GroupId,
    target: &dyn Target,
) -> Option<Space> {
    let [ours, theirs] = [host, other].map(|group| &fused.groups[group]);
    let paired = || can_pair(fused, [host, other], target).then_some(ours.space);
    let space = ours
        .space
        .joined(theirs.space)
        .or_else(paired)
        .filter(|_| ours.members.len() + theirs.members.len() <= MOST_MEMBERS)?;
    // A kernel deals its rows out in one way.
    let slides = |group: &Group| group.members.iter().any(|&id| fused.reach[id] > 0);
    match [host, other].map(|group| fused.partial_sums(group)) {
        [Some(first), Some(second)] if first != second => return None,
        [Some([segments, _]), None] | [None, Some([segments, _])]
            if segments != Expr::ONE && (slides(ours) || slides(theirs)) =>
        {
            return None;
        }
        _ => {}
    }
    if let Kind::Matvec(product) = space.kind {
        let matvecs = ours
            .members
            .iter()
            .chain(&theirs.members)
            .filter(|&&id| fused.node(id).op == Op::Matvec);
        target.best(&Problem::Matvec {
            product,
            matrices: matvecs.count() as i64,
            reduces: false,
        })?;
    }
    // A reduction cannot be recomputed, so its other users must not be made to wait.
    let is_later = |&group: &GroupId| group != other && fused.groups[group].level >= theirs.level;
    let delays = theirs.space.kind != Kind::Map && ours.producers.iter().any(is_later);
    let is_at_hand = |&id: &NodeId| fused.reach_in(id, other, space, target) == Some(0);
    (!delays && ours.members.iter().all(is_at_hand) && !fused.feeds(other, host, true))
        .then_some(space)
}

fn merge(fused: &mut Fused, other: GroupId, host: GroupId, space: Space) {
    let mut members = std::mem::take(&mut fused.groups[other].members);
    members.iter().for_each(|&id| fused.homes[id] = Some(host));
    members.append(&mut fused.groups[host].members);
    (fused.groups[host].members, fused.groups[host].space) = (members, space);
    for producer in std::mem::take(&mut fused.groups[other].producers) {
        fused.groups[producer].users.remove(&other);
        fused.connect(producer, host);
    }
    for user in std::mem::take(&mut fused.groups[other].users) {
        fused.groups[user].producers.remove(&other);
        fused.connect(host, user);
    }
}
