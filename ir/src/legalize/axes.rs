//! Chooses the order of axes in which pointwise work and reductions are done.
//!
//! A convolution leaves its channels last and shows them first. Done as it is written, the norm after
//! it, and all of the backward pass, would walk memory across its grain. So the order that a heavy
//! operation leaves spreads over everything that pointwise operations and views connect to it, forward
//! and backward, and is adopted if fewer bytes then move against their order.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::{self, Order, behind_views};
use crate::graph::{Graph, Node, NodeId, Op, PrefixScan, inverse};
use crate::record::{emit, rebuild};
use crate::{Expr, Tensor};

/// The order in which some nodes are computed. A reduction's is that of its operand.
type Orders = FxHashMap<NodeId, Order>;

pub(super) fn reorder(graph: &Graph) -> Graph {
    let mut chooser = Chooser {
        graph,
        users: graph.users(),
        roots: graph.roots().collect(),
        chosen: Orders::default(),
    };
    let is_heavy = |id: &NodeId| matches!(graph.nodes[*id].op, Op::Matmul { .. } | Op::Result(_));
    let is_given = |id: &NodeId| matches!(graph.nodes[*id].op, Op::Input(_) | Op::Gather);
    for is_seed in [&is_heavy as &dyn Fn(&NodeId) -> bool, &is_given] {
        let mut seen = FxHashSet::default();
        for seed in graph.ids().filter(is_seed) {
            let region = chooser.spread(seed, &mut seen);
            let is_turned = region.values().any(|order| order.inner_stride() != Expr::ONE);
            // A scan fuses only with work in its own order, even if all orders walk memory well.
            let turns_scan =
                region.iter().any(|(&id, order)| is_scanned(graph, id) && !order.is_row_major());
            let saving = || {
                chooser.misplaced_bytes(&region, &Orders::default())
                    - chooser.misplaced_bytes(&region, &region)
            };
            if (is_turned && saving() > 0) || (turns_scan && saving() >= 0) {
                chooser.chosen.extend(region);
            }
        }
    }
    if chooser.chosen.is_empty() { graph.clone() } else { apply(graph, &chooser.chosen) }
}

struct Chooser<'g> {
    graph: &'g Graph,
    users: Vec<Vec<NodeId>>,
    roots: FxHashSet<NodeId>,
    chosen: Orders,
}

fn is_constant(graph: &Graph, id: NodeId) -> bool {
    matches!(graph.nodes[behind_views(graph, id)].op, Op::Const(_))
}

/// The input that a view shows in another arrangement, with no element twice.
fn shown(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let repeats = matches!(graph.nodes[id].op, Op::Broadcast | Op::Unfold { .. });
    analysis::shown(graph, id).filter(|_| !repeats)
}

/// Whether the node can be computed in any order.
fn is_free(graph: &Graph, id: NodeId) -> bool {
    let op = &graph.nodes[id].op;
    op.is_elementwise()
        || is_scanned(graph, id)
        || matches!(op, Op::Reduce { .. })
        || (matches!(op, Op::Concat { .. }) && shown(graph, id).is_none())
}

/// Whether the node is a result that a prefix scan has for each position.
fn is_scanned(graph: &Graph, id: NodeId) -> bool {
    let Node { op: Op::Result(number), inputs, .. } = &graph.nodes[id] else { return false };
    matches!(&graph.nodes[inputs[0]].op, Op::PrefixScan(scan) if *number >= scan.carries)
}

/// The inputs that the node's order concerns.
fn operands(graph: &Graph, id: NodeId) -> &[NodeId] {
    match &graph.nodes[id] {
        Node { op: Op::PrefixScan(scan), inputs, .. } => &inputs[scan.carries..],
        Node { op: Op::Result(_), .. } => &[],
        node => &node.inputs,
    }
}

/// The order of a node's own elements, if it is computed in `order`.
fn result_order(graph: &Graph, id: NodeId, order: &Order) -> Option<Order> {
    let node = &graph.nodes[id];
    match node.op {
        Op::Reduce { .. } => order.shrunk(&graph.nodes[node.inputs[0]].shape, &node.shape),
        _ => Some(order.clone()),
    }
}

impl Chooser<'_> {
    /// The orders in which the nodes around `seed` would read and write as it lies.
    fn spread(&self, seed: NodeId, seen: &mut FxHashSet<NodeId>) -> Orders {
        let graph = self.graph;
        let (mut region, mut pending) =
            (Orders::default(), vec![(seed, Order::row_major(graph.nodes[seed].count()))]);
        while let Some((id, order)) = pending.pop() {
            if self.chosen.contains_key(&id) || !seen.insert(id) {
                continue;
            }
            let node = &graph.nodes[id];
            if let Op::PrefixScan(scan) = &node.op {
                let shape = &graph.nodes[operands(graph, id)[0]].shape;
                if order.resized(shape, scan.axis, Expr::ONE).is_some() {
                    let results = graph.results(id).skip(scan.carries);
                    region.extend(results.clone().chain([id]).map(|own| (own, order.clone())));
                    let sequences = operands(graph, id).iter().filter(|&&own| self.conducts(own));
                    pending
                        .extend(results.chain(sequences.copied()).map(|own| (own, order.clone())));
                }
                continue;
            }
            if is_scanned(graph, id) {
                pending.push((node.inputs[0], order.clone()));
            } else if is_free(graph, id) && !matches!(node.op, Op::Reduce { .. }) {
                region.insert(id, order.clone());
            }
            for &input in node.inputs.iter().filter(|&&input| self.conducts(input)) {
                let own = match node.op {
                    Op::Broadcast => order
                        .shrunk(&node.shape, &graph.nodes[input].shape)
                        .filter(|own| !own.is_row_major()),
                    ref op if op.is_elementwise() => Some(order.clone()),
                    _ => order.through(graph, id, input, true),
                };
                pending.extend(own.map(|own| (input, own)));
            }
            for &user in &self.users[id] {
                let own = match graph.nodes[user].op {
                    Op::Reduce { .. } => {
                        let result = result_order(graph, user, &order);
                        region.extend(result.is_some().then(|| (user, order.clone())));
                        result.filter(|own| !own.is_row_major())
                    }
                    Op::PrefixScan(_) => operands(graph, user).contains(&id).then(|| order.clone()),
                    ref op if op.is_elementwise() => Some(order.clone()),
                    _ => order.through(graph, user, id, false),
                };
                pending.extend(own.map(|own| (user, own)));
            }
        }
        region
    }

    /// Whether an order spreads to the node from a user. A constant's users have nothing in common.
    fn conducts(&self, id: NodeId) -> bool {
        let op = &self.graph.nodes[id].op;
        (op.is_elementwise() || op.is_view() || is_scanned(self.graph, id))
            && !is_constant(self.graph, id)
    }

    /// The node behind `id`'s views, and how `id`'s elements lie, if they lie anywhere.
    fn lying(&self, id: NodeId, orders: &Orders) -> Option<(NodeId, Order)> {
        let graph = self.graph;
        let views = Vec::from_iter(std::iter::successors(Some(id), |&view| shown(graph, view)));
        let base = views[views.len() - 1];
        let node = &graph.nodes[base];
        let order = match orders.get(&base).or(self.chosen.get(&base)) {
            Some(order) => result_order(graph, base, order)?,
            None if node.op.costs_nothing() && !is_free(graph, base) => return None,
            None if matches!(node.op, Op::Random { .. }) => return None,
            None => Order::row_major(node.count()),
        };
        let shown = views
            .windows(2)
            .rev()
            .try_fold(order, |order, pair| order.through(graph, pair[0], pair[1], false));
        Some((base, shown?))
    }

    /// How much the nodes of `region` read or leave against its order, if they are computed in `orders`.
    fn misplaced_bytes(&self, region: &Orders, orders: &Orders) -> i64 {
        let (graph, mut misplaced) = (self.graph, FxHashSet::default());
        let mut expect = |id: NodeId, stride: Expr| {
            let lying = self.lying(id, orders).filter(|(_, order)| order.inner_stride() != stride);
            misplaced.extend(lying.map(|(base, _)| base));
        };
        for &id in region.keys() {
            let stride = orders.get(&id).map_or(Expr::ONE, Order::inner_stride);
            operands(graph, id).iter().for_each(|&input| expect(input, stride));
            let mut pending = vec![id];
            while let Some(id) = pending.pop() {
                if self.roots.contains(&id) {
                    expect(id, Expr::ONE);
                }
                pending
                    .extend(self.users[id].iter().filter(|&&user| shown(graph, user) == Some(id)));
            }
        }
        misplaced
            .into_iter()
            .fold(0, |bytes, id| bytes.saturating_add(graph.nodes[id].bytes().at_bounds()))
    }
}

/// Has each node work on its operands as they lie, between views that undo each other.
fn apply(graph: &Graph, orders: &Orders) -> Graph {
    let mut arranged = Arranged { graph, lying: FxHashMap::default() };
    let replace = |id: NodeId, moved: &[Tensor]| {
        let node = &graph.nodes[id];
        let (order, tensor) =
            match (&node.op, orders.get(&id).filter(|order| !order.is_row_major())) {
                (Op::Reshape | Op::Permute(_), _) => {
                    let input = node.inputs[0];
                    let (order, tensor) = arranged.lying(input, moved);
                    (order.through(graph, id, input, false)?, tensor)
                }
                (Op::PrefixScan(scan), Some(order)) => {
                    return arranged.scanned(id, scan, order, moved);
                }
                (_, Some(order)) => arranged.computed(id, order, moved)?,
                _ => return None,
            };
        let is_untouched =
            node.op.is_simple_view() && !orders.contains_key(&behind_views(graph, id));
        let shown = as_written(tensor, &order, &node.shape);
        arranged.lying.insert(id, (order, tensor));
        (!is_untouched).then(|| vec![shown])
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// A view of `shape` of the elements that `tensor` has in `order`.
fn as_written(tensor: Tensor, order: &Order, shape: &[Expr]) -> Tensor {
    tensor.reshaped(&order.shape()).permuted(&inverse(&order.digits)).reshaped(shape)
}

struct Arranged<'g> {
    graph: &'g Graph,
    /// For a node that is not in row-major order: its order, and a tensor of its elements in that order.
    lying: FxHashMap<NodeId, (Order, Tensor)>,
}

impl Arranged<'_> {
    fn lying(&self, id: NodeId, moved: &[Tensor]) -> (Order, Tensor) {
        let row_major = || (Order::row_major(self.graph.nodes[id].count()), moved[id]);
        self.lying.get(&id).cloned().unwrap_or_else(row_major)
    }

    /// The node's elements in `order`, with its shape.
    fn in_order(&self, id: NodeId, order: &Order, moved: &[Tensor]) -> Tensor {
        let (node, (own, tensor)) = (&self.graph.nodes[id], self.lying(id, moved));
        let stretched = || {
            let source = &self.graph.nodes[node.inputs[0]].shape;
            let (mut small, axes) = order.along(&node.shape)?;
            let whole = small.shape();
            small
                .sizes
                .iter_mut()
                .zip(axes)
                .filter(|(_, axis)| source[*axis] == Expr::ONE)
                .for_each(|(size, _)| *size = Expr::ONE);
            Some(self.in_order(node.inputs[0], &small, moved).broadcast(&whole))
        };
        let tensor = match node.op {
            _ if own == order.simplified() => tensor,
            Op::Const(_) => emit(node.op.clone(), &[], node.dtype, &order.shape()),
            Op::Broadcast if let Some(stretched) = stretched() => stretched,
            _ => moved[id].reshaped(&order.sizes).permuted(&order.digits),
        };
        tensor.reshaped(&order.shape())
    }

    /// A prefix scan that works in `order`, and then its results.
    fn scanned(
        &mut self,
        id: NodeId,
        scan: &PrefixScan,
        order: &Order,
        moved: &[Tensor],
    ) -> Option<Vec<Tensor>> {
        let graph = self.graph;
        let shape = &graph.nodes[operands(graph, id)[0]].shape;
        let (whole, digit) = order.resized(shape, scan.axis, shape[scan.axis])?;
        let (carried, _) = order.resized(shape, scan.axis, Expr::ONE)?;
        let order_of = |number: usize| if number < scan.carries { &carried } else { &whole };
        let inputs = graph.nodes[id].inputs.iter().enumerate();
        let inputs = inputs.map(|(number, &input)| self.in_order(input, order_of(number), moved));
        let (inputs, axis) = (Vec::from_iter(inputs), inverse(&whole.digits)[digit]);
        let (first, sequences) = inputs.split_at(scan.carries);
        let results = PrefixScan { axis, ..scan.clone() }.emit(first, sequences).ok()?;
        // Nothing but its results reads the scan itself.
        let mut shown = vec![results[0]];
        for (number, (old, new)) in graph.results(id).zip(results).enumerate() {
            shown.push(as_written(new, order_of(number), &graph.nodes[old].shape));
            self.lying.insert(old, (order_of(number).simplified(), new));
        }
        Some(shown)
    }

    /// The node, computed in `order`, with the order of its result.
    fn computed(&self, id: NodeId, order: &Order, moved: &[Tensor]) -> Option<(Order, Tensor)> {
        let Node { op, inputs, dtype, shape, .. } = &self.graph.nodes[id];
        let place = |order: &Order, digit: usize| order.digits.iter().position(|&own| own == digit);
        let tensor = match *op {
            Op::Reduce { op, ref axes } => {
                let (order, of_digit) = order.along(&self.graph.nodes[inputs[0]].shape)?;
                let axes = Vec::from_iter(
                    (0..of_digit.len())
                        .filter(|&place| axes.contains(&of_digit[order.digits[place]])),
                );
                let mut shape = order.shape();
                axes.iter().for_each(|&axis| shape[axis] = Expr::ONE);
                let operand = self.in_order(inputs[0], &order, moved);
                if axes.is_empty() {
                    operand
                } else {
                    emit(Op::Reduce { op, axes }, &[operand], *dtype, &shape)
                }
            }
            Op::Concat { axis } => {
                let (whole, digit) = order.resized(shape, axis, shape[axis])?;
                let part = |&part: &NodeId| {
                    let mut own = whole.clone();
                    own.sizes[digit] = self.graph.nodes[part].shape[axis];
                    self.in_order(part, &own, moved)
                };
                emit(
                    Op::Concat { axis: place(&whole, digit)? },
                    &Vec::from_iter(inputs.iter().map(part)),
                    *dtype,
                    &whole.shape(),
                )
            }
            _ => {
                let operands =
                    Vec::from_iter(inputs.iter().map(|&input| self.in_order(input, order, moved)));
                emit(op.clone(), &operands, *dtype, &order.shape())
            }
        };
        Some((result_order(self.graph, id, order)?, tensor))
    }
}
