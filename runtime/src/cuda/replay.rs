//! A model's graphs, kept for the sizes that it has met most recently.

use tensorweld_ir::plan::Routine;

use super::code::Step;
use super::dispatch::dispatches;
use super::driver::{Dispatch, Graph};
use super::stream::Stream;
use crate::Result;
use crate::backend::{Address, Frame};

const CAPACITY: usize = 32;

/// A loop that holds each result until it has the next alternates between two sets of addresses.
/// With a graph for each it never has to update one.
const GRAPHS_PER_SIZES: usize = 2;

/// Most recently used first.
pub(super) struct Replays {
    recent: Vec<Replay>,
    graphs_per_sizes: usize,
}

/// An entry point's graph for one set of sizes, and so for one size class. The addresses of state
/// never change.
struct Replay {
    entry: usize,
    sizes: Vec<i64>,
    inputs: Vec<Address>,
    outputs: Vec<Address>,
    arena: Address,
    dispatches: Vec<Dispatch>,
    /// The step and the turn that each dispatch was made from.
    places: Vec<(usize, i64)>,
    /// The dispatches that are given an input or a result.
    movable: Vec<usize>,
    /// None if there is nothing to launch.
    graph: Option<Box<dyn Graph>>,
}

impl Replays {
    pub fn new() -> Replays {
        Replays { recent: Vec::new(), graphs_per_sizes: GRAPHS_PER_SIZES }
    }

    /// For routines that average. NCCL has all ranks make their graphs at the same calls, so that
    /// must not depend on where a rank's arguments lie.
    pub fn joint() -> Replays {
        Replays { graphs_per_sizes: 1, ..Replays::new() }
    }

    /// # Safety
    /// As for [`Executor::run`](crate::backend::Executor::run).
    pub unsafe fn run(
        &mut self,
        stream: &Stream,
        entry: usize,
        routine: &Routine<Step>,
        frame: &Frame,
    ) -> Result<()> {
        let same_sizes =
            |replay: &Replay| replay.entry == entry && replay.sizes == frame.sizes.values;
        match self
            .recent
            .iter()
            .position(|replay| same_sizes(replay) && replay.has_addresses(frame))
        {
            Some(index) => self.recent[..=index].rotate_right(1),
            None => {
                let mut similar =
                    (0..self.recent.len()).filter(|&index| same_sizes(&self.recent[index]));
                // It is out of the cache while it changes, so a failure leaves nothing half made.
                let replay = match similar.nth(self.graphs_per_sizes - 1) {
                    Some(index) => self.recent.remove(index).moved(stream, routine, frame)?,
                    None => Replay::new(stream, entry, routine, frame)?,
                };
                self.recent.truncate(CAPACITY - 1);
                self.recent.insert(0, replay);
            }
        }
        // SAFETY: the graph has the frame's sizes and addresses.
        self.recent[0].graph.as_mut().map_or(Ok(()), |graph| unsafe { graph.replay(stream.id) })
    }
}

impl Replay {
    fn new(
        stream: &Stream,
        entry: usize,
        routine: &Routine<Step>,
        frame: &Frame,
    ) -> Result<Replay> {
        let (dispatches, places) = dispatches(&*stream.driver, routine, frame)?;
        Ok(Replay {
            entry,
            sizes: frame.sizes.values.to_vec(),
            inputs: frame.inputs.to_vec(),
            outputs: frame.outputs.to_vec(),
            arena: frame.arena,
            graph: (!dispatches.is_empty())
                .then(|| stream.driver.graph(stream.id, &dispatches))
                .transpose()?,
            movable: (0..places.len())
                .filter(|&i| routine.steps[places[i].0].touches_arguments())
                .collect(),
            dispatches,
            places,
        })
    }

    fn has_addresses(&self, frame: &Frame) -> bool {
        self.arena == frame.arena && self.inputs == frame.inputs && self.outputs == frame.outputs
    }

    /// The same graph with the frame's addresses.
    fn moved(mut self, stream: &Stream, routine: &Routine<Step>, frame: &Frame) -> Result<Replay> {
        if self.arena != frame.arena {
            return Replay::new(stream, self.entry, routine, frame);
        }
        for &index in &self.movable {
            let (place, turn) = self.places[index];
            let (step, dispatch) = (&routine.steps[place], &mut self.dispatches[index]);
            let parameter = step.parameter(&*stream.driver, &Frame { turn, ..*frame })?;
            if let Some(graph) = self.graph.as_mut().filter(|_| parameter != dispatch.parameter) {
                dispatch.parameter = parameter;
                graph.update(index, dispatch).map_err(|error| step.blame(error))?;
            }
        }
        self.inputs.copy_from_slice(frame.inputs);
        self.outputs.copy_from_slice(frame.outputs);
        Ok(self)
    }
}
