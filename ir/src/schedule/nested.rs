//! Graphs with loops and calls. Such a graph is cut into straight stages with a body between each
//! two, and each stage and each body is scheduled as a graph of its own. What passes between them has
//! a slot in the arena for as long as it is needed, and a loop's body finds its turn's part of a slot
//! by the offset it is given.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::masks::moved_into_bodies;
use super::rows::{aligned, with_aligned_rows};
use crate::fuse::never_stored;
use crate::graph::{Graph, NodeId, Op};
use crate::hoist::trimmed;
use crate::plan::{Location, Repeat, Routine, Wave};
use crate::select::pack_by_lifetime;
use crate::{Expr, Var};

/// The routine for such a graph, given the means to schedule a piece that runs so many times. Products
/// want operands with this `alignment`.
pub(super) fn routine(
    graph: &Graph,
    alignment: Option<i64>,
    schedule: &mut dyn FnMut(&Graph, Expr) -> Routine<Wave>,
) -> Routine<Wave> {
    let graph = &with_aligned_rows(&trimmed(&moved_into_bodies(graph)), alignment);
    let bodies: Vec<NodeId> =
        graph.ids().filter(|&id| graph.nodes[id].op.body().is_some()).collect();
    let mut cutter = Cutter::new(graph, &bodies);
    let pieces =
        Vec::from_iter((0..).zip(&bodies).map(|(stage, &id)| (stage, cutter.body(id, stage))));
    // A stage learns from the later ones what it must leave for them.
    let mut ordered = vec![cutter.stage(bodies.len())];
    for (stage, body) in pieces.into_iter().rev() {
        ordered.extend([body, cutter.stage(stage)]);
    }
    ordered.reverse();

    let routines = Vec::from_iter(ordered.iter().map(|piece| schedule(&piece.graph, piece.turns)));
    let arena = Arena::of(cutter.slot_bytes, &ordered, &routines);
    let (mut steps, mut repeats, mut cliffs) = (Vec::new(), Vec::new(), Vec::new());
    let (mut reads, mut writes) = (BTreeSet::new(), BTreeSet::new());
    for (number, (piece, own)) in ordered.iter().zip(routines).enumerate() {
        let own = piece.relocated(own, &arena, number);
        reads.extend(own.reads);
        writes.extend(own.writes);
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
    Routine { steps, repeats, arena_bytes: arena.bytes, reads, writes, cliffs }
}

/// Where the slots lie, and the pieces' own temporaries.
struct Arena {
    slots: Vec<Expr>,
    /// For each piece, where its temporaries start and how many bytes of slots are in use meanwhile.
    pieces: Vec<(Expr, Expr)>,
    bytes: Expr,
}

impl Arena {
    fn of(slot_bytes: Vec<Expr>, pieces: &[Piece], routines: &[Routine<Wave>]) -> Arena {
        let mut lives = BTreeMap::new();
        for (number, piece) in pieces.iter().enumerate() {
            for spot in piece.inputs.iter().chain(&piece.outputs) {
                if let Spot::Slot(slot, _) = *spot {
                    lives.entry(slot).or_insert((number, number)).1 = number;
                }
            }
        }
        let slots = || lives.iter().map(|(&slot, &life)| (slot, slot_bytes[slot], life));
        // Temporaries of a constant size fit between slots. The others share a stretch after them.
        let (fixed, varying): (Vec<_>, Vec<_>) = (routines.iter().enumerate())
            .map(|(number, own)| (slot_bytes.len() + number, own.arena_bytes, (number, number)))
            .partition(|(_, bytes, _)| bytes.as_const().is_some());
        let (mut starts, end) =
            pack_by_lifetime(slot_bytes.len() + pieces.len(), slots().chain(fixed));
        varying.iter().for_each(|&(place, ..)| starts[place] = end);
        let sizes = BTreeSet::from_iter(varying.into_iter().map(|(_, bytes, _)| bytes));
        let in_use = |number: usize| {
            let live = slots().filter(|(.., (first, last))| (*first..=*last).contains(&number));
            live.fold(Expr::ZERO, |sum, (_, bytes, _)| sum + bytes)
        };
        let pieces =
            starts.split_off(slot_bytes.len()).into_iter().zip((0..).map(in_use)).collect();
        Arena { slots: starts, pieces, bytes: end + largest(&Vec::from_iter(sizes)) }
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

fn behind_reshapes(graph: &Graph, mut id: NodeId) -> NodeId {
    while graph.nodes[id].op == Op::Reshape {
        id = graph.nodes[id].inputs[0];
    }
    id
}

/// Where a value lies before the slots have been packed.
#[derive(Clone, Copy)]
enum Spot {
    Given(Location),
    /// This many bytes into a slot.
    Slot(usize, Expr),
}

/// A stage or a body, and where its inputs and outputs really are.
struct Piece {
    graph: Graph,
    inputs: Vec<Spot>,
    outputs: Vec<Spot>,
    turns: Expr,
}

impl Piece {
    /// The piece's routine as part of the whole one, in which it has this `number`.
    fn relocated(&self, mut routine: Routine<Wave>, arena: &Arena, number: usize) -> Routine<Wave> {
        let (start, slot_bytes) = arena.pieces[number];
        for place in 0..routine.steps.len() {
            // A step counts its own loops' turns and this one's together.
            let inner = routine.turns(place);
            let turn = Expr::var(Var::Turn, self.turns * inner);
            let given = |spot: Spot| match spot {
                Spot::Slot(slot, offset) if inner != Expr::ONE => {
                    Location::Arena(arena.slots[slot] + offset.with(Var::Turn, turn / inner))
                }
                Spot::Slot(slot, offset) => Location::Arena(arena.slots[slot] + offset),
                Spot::Given(location) => location,
            };
            for call in &mut routine.steps[place] {
                call.cost.live_bytes = call.cost.live_bytes + slot_bytes;
                for location in call.locations_mut() {
                    *location = match *location {
                        Location::Input(number) => given(self.inputs[number]),
                        Location::Output(number) => given(self.outputs[number]),
                        Location::Arena(offset) => {
                            Location::Arena(start + offset.with(Var::Turn, turn % inner))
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
    exports: Vec<Vec<(NodeId, Spot)>>,
    /// Where values lie that later pieces may read.
    spots: FxHashMap<NodeId, Spot>,
    slot_bytes: Vec<Expr>,
    /// Attention's masks and biases, which each stage computes for itself.
    quadratic: FxHashSet<NodeId>,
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
        let outputs = (0..).map(|number| Spot::Given(Location::Output(number)));
        exports.push(graph.outputs.iter().copied().zip(outputs).collect());
        let (spots, slot_bytes) = Default::default();
        Cutter { graph, stages, exports, spots, slot_bytes, quadratic: never_stored(graph) }
    }

    fn allocate(&mut self, bytes: Expr) -> usize {
        self.slot_bytes.push(aligned(bytes));
        self.slot_bytes.len() - 1
    }

    /// Where a later piece finds the node, which the stage that computes it is told to leave there.
    fn export(&mut self, id: NodeId) -> Spot {
        let id = behind_reshapes(self.graph, id);
        let node = &self.graph.nodes[id];
        match (&node.op, self.spots.get(&id)) {
            (_, Some(&known)) => known,
            (&Op::Input(number), _) => Spot::Given(Location::Input(number)),
            (&Op::Read(state), _) => Spot::Given(Location::State(state)),
            _ => {
                let spot = Spot::Slot(self.allocate(node.bytes()), Expr::ZERO);
                self.exports[self.stages[id]].push((id, spot));
                self.spots.insert(id, spot);
                spot
            }
        }
    }

    /// Where a turn finds this `row` of a sequence. Only a place in the arena can have an offset.
    fn export_row(&mut self, id: NodeId, row: Expr, stage: usize) -> Spot {
        let node = &self.graph.nodes[id];
        let offset = node.shape[1] * node.dtype.size() as i64 * row;
        match self.export(id) {
            Spot::Slot(slot, start) => Spot::Slot(slot, start + offset),
            given if node.shape[0] == Expr::ONE => given,
            Spot::Given(_) => {
                let slot = self.allocate(node.bytes());
                self.exports[stage].push((id, Spot::Slot(slot, Expr::ZERO)));
                Spot::Slot(slot, offset)
            }
        }
    }

    /// The piece for a loop, or for a call as one that has a single turn.
    fn body(&mut self, id: NodeId, stage: usize) -> Piece {
        let node = &self.graph.nodes[id];
        let body = node.op.body().expect("it is a loop or a call");
        let (turns, reverse, carries, sequences) = match &node.op {
            Op::Loop(own) => (own.length, own.reverse, own.carries, own.sequences),
            _ => (Expr::ONE, false, 0, 0),
        };
        let turn = Expr::var(Var::Turn, turns);
        let row = if reverse { turns - 1 - turn } else { turn };
        let size = |number: usize| aligned(body.nodes[body.outputs[number]].bytes());
        let value = |number: usize| behind_reshapes(body, body.outputs[number]);
        let mut stacked = Vec::from_iter(carries..body.outputs.len());
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for carry in 0..carries {
            let is_before = |number| body.nodes[value(number)].op == Op::Input(carry);
            let is_it = |number: &mut usize| is_before(*number) || value(*number) == value(carry);
            let kept = Vec::from_iter(stacked.extract_if(.., is_it));
            // A carry that is also a result has a row for each of its values. Any other has two
            // places, which the turns read and write alternately.
            let slot =
                self.allocate(size(carry) * if kept.is_empty() { 2.into() } else { turns + 1 });
            let after = |done: Expr| {
                let place = match reverse {
                    _ if kept.is_empty() => done % 2,
                    true => turns - done,
                    false => done,
                };
                Spot::Slot(slot, size(carry) * place)
            };
            self.exports[stage].push((node.inputs[carry], after(Expr::ZERO)));
            inputs.push(after(turn));
            outputs.push((body.outputs[carry], after(turn + 1)));
            self.spots.insert(id + 1 + carry, after(turns));
            for &number in &kept {
                let first_row = i64::from(is_before(number) == reverse);
                self.spots.insert(id + 1 + number, Spot::Slot(slot, size(carry) * first_row));
            }
        }
        for number in stacked {
            let slot = self.allocate(size(number) * turns);
            outputs.push((body.outputs[number], Spot::Slot(slot, size(number) * row)));
            self.spots.insert(id + 1 + number, Spot::Slot(slot, Expr::ZERO));
        }
        let (sliced, whole) = node.inputs[carries..].split_at(sequences);
        inputs.extend(sliced.iter().map(|&operand| self.export_row(operand, row, stage)));
        inputs.extend(whole.iter().map(|&operand| self.export(operand)));
        let (roots, outputs) = outputs.into_iter().unzip();
        let mut graph = Graph { outputs: roots, ..body.clone() };
        // Weights that are seen to be state can be loaded before the turn before has ended.
        for node in &mut graph.nodes {
            if let Op::Input(number) = node.op
                && let Spot::Given(Location::State(state)) = inputs[number]
            {
                node.op = Op::Read(state);
            }
        }
        Piece { graph, inputs, outputs, turns }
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
            op if (op.is_elementwise() || *op == Op::Gather) && self.quadratic.contains(&id) => {
                false
            }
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
