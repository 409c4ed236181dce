//! Graphs with loops. Such a graph is cut into straight stages with a loop between each two, and
//! each stage and each body is scheduled as a graph of its own. What passes between them has a
//! slot in the arena, and a body finds its turn's part of a slot by the offset that it is given.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeId, Op, Scan, UserKernel};
use crate::plan::{ALIGNMENT, Location, Repeat, Routine, Wave};
use crate::record::rebuild;
use crate::{DType, Expr, Tensor, Var};

pub(super) fn has_loops(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| scan_of(node).is_some())
}

/// The routine for a graph with loops, given the means to schedule one without.
pub(super) fn routine(
    graph: &Graph,
    straight: &mut dyn FnMut(&Graph) -> Routine<Wave>,
) -> Routine<Wave> {
    let graph = &prepared(graph);
    let scans: Vec<NodeId> =
        (0..graph.nodes.len()).filter(|&id| scan_of(&graph.nodes[id]).is_some()).collect();
    let mut cutter = Cutter::new(graph, &scans);
    let mut pieces = Vec::new();
    for (stage, &scan) in scans.iter().enumerate() {
        cutter.place_results(scan);
        pieces.push((stage, cutter.body(scan, stage)));
    }
    // A stage learns from the later ones what it must leave for them.
    let mut ordered = vec![cutter.stage(scans.len())];
    for (stage, body) in pieces.into_iter().rev() {
        ordered.extend([body, cutter.stage(stage)]);
    }

    let (slots, mut scratch) = (cutter.slot_bytes, BTreeSet::new());
    let (mut steps, mut repeats) = (Vec::new(), Vec::new());
    let (mut reads, mut writes) = (BTreeSet::new(), BTreeSet::new());
    for piece in ordered.into_iter().rev() {
        let mut own = straight(&piece.graph);
        for call in own.steps.iter_mut().flatten() {
            call.cost.live_bytes = call.cost.live_bytes + slots;
            let written = call.cost.written.iter_mut().map(|region| &mut region.location);
            for location in call.buffers.iter_mut().chain(written) {
                *location = match *location {
                    Location::Input(number) => piece.inputs[number],
                    Location::Output(number) => piece.outputs[number],
                    Location::Arena(offset) => Location::Arena(slots + offset),
                    state @ Location::State(_) => state,
                };
            }
        }
        let is_state =
            |at: &Location| if let Location::State(state) = *at { Some(state) } else { None };
        reads.extend(own.reads.into_iter().chain(piece.inputs.iter().filter_map(is_state)));
        writes.extend(own.writes);
        scratch.insert(own.arena_bytes);
        let range = steps.len()..steps.len() + own.steps.len();
        if let Some(scan) = piece.scan {
            let given = |kernel: &UserKernel| {
                [&piece.inputs[..kernel.inputs.len()], &piece.outputs].concat()
            };
            let replacement = scan.kernel.as_ref().map(|kernel| (kernel.clone(), given(kernel)));
            repeats.push(Repeat { steps: range, count: scan.length, replacement });
        }
        steps.extend(own.steps);
    }
    let (reads, writes) = (Vec::from_iter(reads), Vec::from_iter(writes));
    Routine {
        steps,
        repeats,
        arena_bytes: slots + largest(&Vec::from_iter(scratch)),
        reads,
        writes,
    }
}

/// A balanced tree that names each size once. [`Expr::greatest`] names its operands twice, so a
/// chain of those doubles with every piece.
fn largest(sizes: &[Expr]) -> Expr {
    match sizes.split_at(sizes.len() / 2) {
        ([], rest) => rest.first().copied().unwrap_or(Expr::ZERO),
        (left, right) => -(-largest(left)).least(-largest(right)),
    }
}

fn scan_of(node: &Node) -> Option<&Scan> {
    if let Op::Scan(scan) = &node.op { Some(scan) } else { None }
}

fn aligned(bytes: Expr) -> Expr {
    bytes.div_ceil(ALIGNMENT) * ALIGNMENT
}

/// The graph with loops that do only what is needed, and whose sequences are aligned rows.
fn prepared(graph: &Graph) -> Graph {
    let mut is_live = vec![false; graph.nodes.len()];
    graph.roots().for_each(|root| is_live[root] = true);
    let mut results: FxHashMap<NodeId, BTreeSet<usize>> = FxHashMap::default();
    let mut trimmed = FxHashMap::default();
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        match (&node.op, is_live[id]) {
            (_, false) => {}
            (Op::Scan(scan), _) => {
                let wanted = results.entry(id).or_default();
                let (scan, operands) = trim(scan, wanted);
                operands.iter().for_each(|&number| is_live[node.inputs[number]] = true);
                trimmed.insert(id, (scan, operands));
            }
            (op, _) => {
                node.inputs.iter().for_each(|&input| is_live[input] = true);
                if let Op::Extra(number) = *op {
                    results.entry(node.inputs[0]).or_default().insert(number);
                }
            }
        }
    }

    let mut made: FxHashMap<(NodeId, usize), Tensor> = FxHashMap::default();
    let replace = |id: NodeId, inputs: &[Tensor]| {
        let node = &graph.nodes[id];
        if let Op::Extra(number) = node.op {
            return made.get(&(node.inputs[0], number)).map(|result| result.reshaped(&node.shape));
        }
        let (scan, numbers) = trimmed.remove(&id)?;
        let length = scan.length;
        let pitch = |count: Expr, dtype: DType| match length {
            Expr::ONE => count,
            _ => aligned(count * dtype.size() as i64) / dtype.size() as i64,
        };
        let mut operands: Vec<Tensor> = numbers.iter().map(|&number| inputs[number]).collect();
        for sequence in &mut operands[scan.carries..][..scan.sequences] {
            let count = Expr::product(&sequence.sizes().ok()?[1..]);
            let spare = pitch(count, sequence.dtype()) - count;
            *sequence = sequence.reshaped(&[length, count]).pad(1, 0, spare, 0);
        }
        let (node, outputs) = scan.emit(&operands, pitch).ok()?;
        made.extend(results[&id].iter().map(|&number| (id, number)).zip(outputs));
        Some(node)
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// The loop with just the `wanted` results, and the operands that it still has. The carries that
/// those results depend on are added to `wanted`.
fn trim(scan: &Scan, wanted: &mut BTreeSet<usize>) -> (Scan, Vec<usize>) {
    // A user's kernel has the arguments that it has.
    let given = scan.kernel.as_ref().map_or(0, |kernel| kernel.inputs.len());
    wanted.extend(0..scan.kernel.as_ref().map_or(0, |kernel| kernel.results.len()));
    loop {
        let outputs = wanted.iter().map(|&number| scan.body.outputs[number]).collect();
        let mut body = Graph { outputs, ..scan.body.clone() }.pruned();
        let is_input =
            |node: &Node| if let Op::Input(number) = node.op { Some(number) } else { None };
        let mut used: BTreeSet<usize> =
            body.nodes.iter().filter_map(is_input).chain(0..given).collect();
        let count = wanted.len();
        wanted.extend(used.range(..scan.carries));
        if wanted.len() > count {
            continue;
        }
        used.extend(wanted.range(..scan.carries));
        for node in &mut body.nodes {
            if let Op::Input(number) = &mut node.op {
                *number = used.range(..*number).count();
            }
        }
        let carries = used.range(..scan.carries).count();
        let sequences = used.range(scan.carries..scan.carries + scan.sequences).count();
        return (
            Scan { body, length: scan.length, carries, sequences, kernel: scan.kernel.clone() },
            Vec::from_iter(used),
        );
    }
}

/// A graph without loops, and where its inputs and outputs really are.
struct Piece<'g> {
    graph: Graph,
    inputs: Vec<Location>,
    outputs: Vec<Location>,
    /// The loop whose body it is.
    scan: Option<&'g Scan>,
}

struct Cutter<'g> {
    graph: &'g Graph,
    /// The first stage that needs each node, which is the one that computes it.
    stages: Vec<usize>,
    /// For each stage, the values that it leaves and where.
    exports: Vec<Vec<(NodeId, Location)>>,
    /// Where values lie that later pieces may read.
    slots: FxHashMap<NodeId, Location>,
    /// For each loop and result, the start of its slot.
    results: FxHashMap<(NodeId, usize), Expr>,
    slot_bytes: Expr,
}

impl<'g> Cutter<'g> {
    fn new(graph: &'g Graph, scans: &[NodeId]) -> Self {
        let mut stages = vec![scans.len(); graph.nodes.len()];
        scans.iter().enumerate().for_each(|(stage, &scan)| stages[scan] = stage);
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            node.inputs.iter().for_each(|&input| stages[input] = stages[input].min(stages[id]));
        }
        let mut exports = vec![Vec::new(); scans.len()];
        exports.push(graph.outputs.iter().copied().zip((0..).map(Location::Output)).collect());
        let (slots, results) = Default::default();
        Cutter { graph, stages, exports, slots, results, slot_bytes: Expr::ZERO }
    }

    fn allocate(&mut self, bytes: Expr) -> Expr {
        let start = self.slot_bytes;
        self.slot_bytes = start + aligned(bytes);
        start
    }

    /// Where a later piece finds the node, which the stage that computes it is told to leave there.
    fn export(&mut self, id: NodeId) -> Location {
        let node = &self.graph.nodes[id];
        match (&node.op, self.slots.get(&id)) {
            (_, Some(&known)) => known,
            (Op::Reshape, _) => self.export(node.inputs[0]),
            (&Op::Input(number), _) => Location::Input(number),
            (&Op::Read(state), _) => Location::State(state),
            _ => {
                let location = Location::Arena(self.allocate(bytes(node)));
                let source = if let Op::Extra(_) = node.op { node.inputs[0] } else { id };
                self.exports[self.stages[source]].push((id, location));
                self.slots.insert(id, location);
                location
            }
        }
    }

    /// A carry has two places, which the turns read and write alternately.
    fn place_results(&mut self, id: NodeId) {
        let graph = self.graph;
        let Some(scan) = scan_of(&graph.nodes[id]) else { return };
        for (number, &output) in scan.body.outputs.iter().enumerate() {
            let (size, is_carry) =
                (aligned(bytes(&scan.body.nodes[output])), number < scan.carries);
            let start = self.allocate(if is_carry { size * 2 } else { size * scan.length });
            self.results.insert((id, number), start);
            let last =
                Location::Arena(if is_carry { start + size * (scan.length % 2) } else { start });
            let is_it = |node: &Node| node.op == Op::Extra(number) && node.inputs == [id];
            let extras = (id..graph.nodes.len()).filter(|&extra| is_it(&graph.nodes[extra]));
            self.slots.extend(extras.map(|extra| (extra, last)));
        }
    }

    fn body(&mut self, id: NodeId, stage: usize) -> Piece<'g> {
        let node = &self.graph.nodes[id];
        let scan = scan_of(node).expect("only loops have bodies");
        let turn = Expr::var(Var::Turn, scan.length);
        let mut inputs = Vec::new();
        for (number, &operand) in node.inputs.iter().enumerate() {
            let own = &self.graph.nodes[operand];
            inputs.push(if number < scan.carries {
                let start = self.results[&(id, number)];
                self.exports[stage].push((operand, Location::Arena(start)));
                Location::Arena(start + aligned(bytes(own)) * (turn % 2))
            } else if number < scan.carries + scan.sequences && scan.length != Expr::ONE {
                // Only a place in the arena can have an offset.
                let start = self.allocate(bytes(own));
                self.exports[stage].push((operand, Location::Arena(start)));
                Location::Arena(start + own.shape[1] * own.dtype.size() as i64 * turn)
            } else {
                self.export(operand)
            });
        }
        let output = |(number, &output): (usize, &NodeId)| {
            let place = if number < scan.carries { (turn + 1) % 2 } else { turn };
            Location::Arena(
                self.results[&(id, number)] + aligned(bytes(&scan.body.nodes[output])) * place,
            )
        };
        let outputs = scan.body.outputs.iter().enumerate().map(output).collect();
        Piece { graph: scan.body.clone(), inputs, outputs, scan: Some(scan) }
    }

    fn stage(&mut self, stage: usize) -> Piece<'g> {
        let graph = self.graph;
        let (roots, outputs) = std::mem::take(&mut self.exports[stage]).into_iter().unzip();
        let mut own = Graph { outputs: roots, ..Graph::default() };
        if stage + 1 == self.exports.len() {
            own.writes.clone_from(&graph.writes);
            own.checks
                .extend(graph.checks.iter().filter(|&&id| scan_of(&graph.nodes[id]).is_none()));
        }
        let (mut seen, mut inputs) = (BTreeSet::new(), FxHashMap::default());
        let mut locations = Vec::new();
        let mut pending: Vec<NodeId> = own.roots().collect();
        while let Some(id) = pending.pop() {
            let node = &graph.nodes[id];
            let is_given = match node.op {
                _ if !seen.insert(id) => continue,
                Op::Input(_) => true,
                Op::Read(_) => false,
                Op::Extra(_) if scan_of(&graph.nodes[node.inputs[0]]).is_some() => true,
                // Attention's further results can only be had from where it runs.
                Op::Extra(_) => self.stages[node.inputs[0]] < stage,
                ref op => self.stages[id] < stage && !op.costs_nothing(),
            };
            if is_given {
                inputs.insert(id, locations.len());
                locations.push(self.export(id));
            } else {
                pending.extend(&node.inputs);
            }
        }
        let places: FxHashMap<NodeId, NodeId> = seen.iter().copied().zip(0..).collect();
        let copy = |id: &NodeId| {
            let node = graph.nodes[*id].clone();
            match inputs.get(id) {
                Some(&number) => Node { op: Op::Input(number), inputs: Vec::new(), ..node },
                None => Node { inputs: node.inputs.iter().map(|x| places[x]).collect(), ..node },
            }
        };
        let graph = own.with_nodes(seen.iter().map(copy).collect(), |id| places[&id]);
        Piece { graph, inputs: locations, outputs, scan: None }
    }
}

fn bytes(node: &Node) -> Expr {
    node.count() * node.dtype.size() as i64
}
