//! Graphs with loops and calls. Such a graph is cut into straight stages with a body between each
//! two, and each stage and each body is scheduled as a graph of its own. What passes between them has
//! a slot in the arena, and a loop's body finds its turn's part of a slot by the offset it is given.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::masks::moved_into_bodies;
use crate::graph::{Call, Graph, Loop, NodeId, Op};
use crate::plan::{ALIGNMENT, Location, Repeat, Routine, Wave};
use crate::record::{emit_results, rebuild};
use crate::{DType, Expr, Tensor, Var};

/// The routine for such a graph, given the means to schedule its pieces.
pub(super) fn routine(
    graph: &Graph,
    schedule: &mut dyn FnMut(&Graph) -> Routine<Wave>,
) -> Routine<Wave> {
    let graph = &prepared(&moved_into_bodies(graph));
    let bodies: Vec<NodeId> =
        graph.ids().filter(|&id| graph.nodes[id].op.body().is_some()).collect();
    let mut cutter = Cutter::new(graph, &bodies);
    let mut pieces = Vec::new();
    for (stage, &id) in bodies.iter().enumerate() {
        cutter.place_results(id);
        pieces.push((stage, cutter.body(id, stage)));
    }
    // A stage learns from the later ones what it must leave for them.
    let mut ordered = vec![cutter.stage(bodies.len())];
    for (stage, body) in pieces.into_iter().rev() {
        ordered.extend([body, cutter.stage(stage)]);
    }

    let (slots, mut scratch) = (cutter.slot_bytes, BTreeSet::new());
    let (mut steps, mut repeats, mut cliffs) = (Vec::new(), Vec::new(), Vec::new());
    let (mut reads, mut writes) = (BTreeSet::new(), BTreeSet::new());
    for piece in ordered.into_iter().rev() {
        let own = piece.relocated(schedule(&piece.graph), slots);
        let is_state =
            |at: &Location| if let Location::State(state) = *at { Some(state) } else { None };
        reads.extend(own.reads.into_iter().chain(piece.inputs.iter().filter_map(is_state)));
        writes.extend(own.writes);
        scratch.insert(own.arena_bytes);
        cliffs.extend(own.cliffs);
        let whole = Repeat { steps: 0..own.steps.len(), count: piece.turns };
        let all = (piece.turns != Expr::ONE && !own.steps.is_empty())
            .then_some(whole)
            .into_iter()
            .chain(own.repeats);
        let start = steps.len();
        repeats.extend(
            all.map(|own| Repeat { steps: start + own.steps.start..start + own.steps.end, ..own }),
        );
        steps.extend(own.steps);
    }
    let (reads, writes) = (Vec::from_iter(reads), Vec::from_iter(writes));
    Routine {
        steps,
        repeats,
        arena_bytes: slots + largest(&Vec::from_iter(scratch)),
        reads,
        writes,
        cliffs,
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

/// The turns, carries and sequences of a loop, or of a call as one that has a single turn.
fn header(op: &Op) -> (Expr, usize, usize) {
    if let Op::Loop(own) = op {
        (own.length, own.carries, own.sequences)
    } else {
        (Expr::ONE, 0, 0)
    }
}

fn aligned(bytes: Expr) -> Expr {
    bytes.div_ceil(ALIGNMENT) * ALIGNMENT
}

/// The graph with bodies that do only what is needed, and loops whose sequences are aligned rows.
fn prepared(graph: &Graph) -> Graph {
    let mut is_live = vec![false; graph.nodes.len()];
    graph.roots().for_each(|root| is_live[root] = true);
    let mut trimmed = FxHashMap::default();
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        match node.op.body() {
            _ if !is_live[id] => {}
            None => node.inputs.iter().for_each(|&input| is_live[input] = true),
            Some(body) => {
                let wanted =
                    (0..body.outputs.len()).filter(|number| is_live[id + 1 + number]).collect();
                let own = Trimmed::of(body, header(&node.op).1, wanted);
                own.operands.iter().for_each(|&number| is_live[node.inputs[number]] = true);
                trimmed.insert(id, own);
            }
        }
    }

    let replace = |id: NodeId, moved: &[Tensor]| {
        let Trimmed { body, operands: kept, results: wanted } = trimmed.remove(&id)?;
        let node = &graph.nodes[id];
        let mut operands: Vec<Tensor> =
            kept.iter().map(|&number| moved[node.inputs[number]]).collect();
        let (own, results) = if let Op::Loop(old) = &node.op {
            let (length, carries) = (old.length, kept.range(..old.carries).count());
            let sequences = kept.range(old.carries..old.carries + old.sequences).count();
            let pitch = |count: Expr, dtype: DType| match length {
                Expr::ONE => count,
                _ => aligned(count * dtype.size() as i64) / dtype.size() as i64,
            };
            for sequence in &mut operands[carries..][..sequences] {
                let count = Expr::product(&sequence.sizes().ok()?[1..]);
                let spare = pitch(count, sequence.dtype()) - count;
                *sequence = sequence.reshaped(&[length, count]).pad(1, 0, spare, 0);
            }
            Loop { body, length, carries, sequences }.emit(&operands, pitch).ok()?
        } else {
            let layouts = Vec::from_iter(
                body.outputs.iter().map(|&id| (body.nodes[id].dtype, body.nodes[id].shape.clone())),
            );
            emit_results(Op::Call(Call { body, kernel: None }.into()), &operands, &layouts).ok()?
        };
        let made: FxHashMap<usize, Tensor> = wanted.into_iter().zip(results).collect();
        let result = |(number, old): (usize, NodeId)| {
            let old = &graph.nodes[old];
            made.get(&number).map_or_else(
                || Tensor::splat(0.0, old.dtype, &old.shape),
                |new| new.reshaped(&old.shape),
            )
        };
        Some([own].into_iter().chain(graph.results(id).enumerate().map(result)).collect())
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// A body with some of its results, and the operands that it still has.
struct Trimmed {
    body: Graph,
    operands: BTreeSet<usize>,
    results: BTreeSet<usize>,
}

impl Trimmed {
    /// The carries that the `results` depend on are kept too.
    fn of(whole: &Graph, carries: usize, mut results: BTreeSet<usize>) -> Trimmed {
        loop {
            let outputs = results.iter().map(|&number| whole.outputs[number]).collect();
            let mut body = Graph { outputs, ..whole.clone() }.pruned();
            let inputs = body.nodes.iter().filter_map(|node| {
                if let Op::Input(number) = node.op { Some(number) } else { None }
            });
            let mut operands: BTreeSet<usize> = inputs.collect();
            let count = results.len();
            results.extend(operands.range(..carries));
            if results.len() > count {
                continue;
            }
            operands.extend(results.range(..carries));
            for node in &mut body.nodes {
                if let Op::Input(number) = &mut node.op {
                    *number = operands.range(..*number).count();
                }
            }
            return Trimmed { body, operands, results };
        }
    }
}

/// A stage or a body, and where its inputs and outputs really are.
struct Piece {
    graph: Graph,
    inputs: Vec<Location>,
    outputs: Vec<Location>,
    turns: Expr,
}

impl Piece {
    /// The piece's routine as part of the whole one, whose arena starts with `slots` bytes.
    fn relocated(&self, mut routine: Routine<Wave>, slots: Expr) -> Routine<Wave> {
        for place in 0..routine.steps.len() {
            // A step counts its own loops' turns and this one's together.
            let inner = routine.turns(place);
            let turn = Expr::var(Var::Turn, self.turns * inner);
            let given = |location: Location| match location {
                Location::Arena(offset) if inner != Expr::ONE => {
                    Location::Arena(offset.with(Var::Turn, turn / inner))
                }
                _ => location,
            };
            for call in &mut routine.steps[place] {
                call.cost.live_bytes = call.cost.live_bytes + slots;
                for location in call.locations_mut() {
                    *location = match *location {
                        Location::Input(number) => given(self.inputs[number]),
                        Location::Output(number) => given(self.outputs[number]),
                        Location::Arena(offset) => {
                            Location::Arena(slots + offset.with(Var::Turn, turn % inner))
                        }
                        fixed @ (Location::State(_) | Location::Table(_)) => fixed,
                    };
                }
            }
        }
        routine
    }
}

struct Cutter<'g> {
    graph: &'g Graph,
    /// The first stage that needs each node, which is the one that computes it.
    stages: Vec<usize>,
    /// For each stage, the values that it leaves and where.
    exports: Vec<Vec<(NodeId, Location)>>,
    /// Where values lie that later pieces may read.
    slots: FxHashMap<NodeId, Location>,
    /// For each result of a loop or a call, the start of its slot.
    starts: FxHashMap<NodeId, Expr>,
    slot_bytes: Expr,
}

impl<'g> Cutter<'g> {
    fn new(graph: &'g Graph, bodies: &[NodeId]) -> Self {
        let mut stages = vec![bodies.len(); graph.nodes.len()];
        bodies.iter().enumerate().for_each(|(stage, &id)| stages[id] = stage);
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            node.inputs.iter().for_each(|&input| stages[input] = stages[input].min(stages[id]));
            graph.results(id).for_each(|result| stages[result] = stages[id]);
        }
        let mut exports = vec![Vec::new(); bodies.len()];
        exports.push(graph.outputs.iter().copied().zip((0..).map(Location::Output)).collect());
        let (slots, starts) = Default::default();
        Cutter { graph, stages, exports, slots, starts, slot_bytes: Expr::ZERO }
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
                let location = Location::Arena(self.allocate(node.bytes()));
                self.exports[self.stages[id]].push((id, location));
                self.slots.insert(id, location);
                location
            }
        }
    }

    /// The bytes that each of a body's outputs takes up.
    fn output_bytes(&self, id: NodeId) -> Vec<Expr> {
        let body = self.graph.nodes[id].op.body().into_iter();
        body.flat_map(|body| body.outputs.iter().map(|&output| aligned(body.nodes[output].bytes())))
            .collect()
    }

    /// A carry has two places, which the turns read and write alternately.
    fn place_results(&mut self, id: NodeId) {
        let (turns, carries, _) = header(&self.graph.nodes[id].op);
        for (number, (result, size)) in
            self.graph.results(id).zip(self.output_bytes(id)).enumerate()
        {
            let is_carry = number < carries;
            let start = self.allocate(if is_carry { size * 2 } else { size * turns });
            self.starts.insert(result, start);
            self.slots.insert(
                result,
                Location::Arena(if is_carry { start + size * (turns % 2) } else { start }),
            );
        }
    }

    fn body(&mut self, id: NodeId, stage: usize) -> Piece {
        let node = &self.graph.nodes[id];
        let (turns, carries, sequences) = header(&node.op);
        let turn = Expr::var(Var::Turn, turns);
        let mut inputs = Vec::new();
        for (number, &operand) in node.inputs.iter().enumerate() {
            let own = &self.graph.nodes[operand];
            inputs.push(if number < carries {
                let start = self.starts[&(id + 1 + number)];
                self.exports[stage].push((operand, Location::Arena(start)));
                Location::Arena(start + aligned(own.bytes()) * (turn % 2))
            } else if number < carries + sequences && turns != Expr::ONE {
                // Only a place in the arena can have an offset.
                let start = self.allocate(own.bytes());
                self.exports[stage].push((operand, Location::Arena(start)));
                Location::Arena(start + own.shape[1] * own.dtype.size() as i64 * turn)
            } else {
                self.export(operand)
            });
        }
        let output = |(number, size): (usize, Expr)| {
            let place = if number < carries { (turn + 1) % 2 } else { turn };
            Location::Arena(self.starts[&(id + 1 + number)] + size * place)
        };
        let outputs = self.output_bytes(id).into_iter().enumerate().map(output).collect();
        Piece { graph: node.op.body().cloned().unwrap_or_default(), inputs, outputs, turns }
    }

    fn stage(&mut self, stage: usize) -> Piece {
        let graph = self.graph;
        let (roots, outputs) = std::mem::take(&mut self.exports[stage]).into_iter().unzip();
        let mut wanted = Graph { outputs: roots, ..Graph::default() };
        if stage + 1 == self.exports.len() {
            wanted.writes.clone_from(&graph.writes);
            wanted
                .checks
                .extend(graph.checks.iter().filter(|&&id| graph.nodes[id].op.body().is_none()));
        }
        let is_given = |id: NodeId| match &graph.nodes[id].op {
            Op::Input(_) => true,
            Op::Read(_) => false,
            op => self.stages[id] < stage && !op.costs_nothing(),
        };
        let mut given = Vec::new();
        let graph = graph.part(&wanted, is_given, |id| {
            given.push(id);
            given.len() - 1
        });
        Piece {
            graph,
            inputs: given.into_iter().map(|id| self.export(id)).collect(),
            outputs,
            turns: Expr::ONE,
        }
    }
}
