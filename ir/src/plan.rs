//! What the runtime executes: data, made once per target.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::graph::UserKernel;
use crate::{DType, Expr, Precision, TensorSpec};

/// Every buffer, and every offset into the arena, is aligned to this many bytes.
pub const ALIGNMENT: i64 = 256;

/// A model's routines for one target, each a list of that target's steps `S`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan<S> {
    /// State that is a function of other state, numbered after the schema's. It is never saved.
    pub derived: Vec<TensorSpec>,
    /// For each state group, the routine that fills it. It reads the seed alone.
    pub inits: Vec<Routine<S>>,
    /// Recomputes the derived state. It must run after anything but an entry point has written a
    /// state that it reads; entry points keep the derived state current themselves.
    pub refresh: Routine<S>,
    /// One for each entry point, and then one for each of `joint`.
    pub entries: Vec<Routine<S>>,
    /// The entry points that have another routine for when there are other ranks.
    pub joint: Vec<usize>,
}

/// Steps that run one after another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routine<S> {
    pub steps: Vec<S>,
    /// In order, and not overlapping.
    pub repeats: Vec<Repeat>,
    pub arena_bytes: Expr,
    /// The states it reads and those it writes, derived ones included.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
}

/// Steps that run `count` times in a row. Their offsets into the arena may use
/// [`Var::Turn`](crate::Var::Turn).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repeat {
    pub steps: Range<usize>,
    pub count: Expr,
    /// A kernel that a GPU runs in place of the steps, and its inputs and results.
    pub replacement: Option<(UserKernel, Vec<Location>)>,
}

impl<S> Routine<S> {
    /// The steps in stretches, each with its [`Repeat`] if it has one.
    fn stretches(&self) -> impl Iterator<Item = (Range<usize>, Option<&Repeat>)> {
        let ends = [0].into_iter().chain(self.repeats.iter().map(|repeat| repeat.steps.end));
        let repeats = self.repeats.iter().map(Some).chain([None]);
        ends.zip(repeats).flat_map(|(start, repeat)| {
            let end = repeat.map_or(self.steps.len(), |repeat| repeat.steps.start);
            let repeated = repeat.map(|repeat| (repeat.steps.clone(), Some(repeat)));
            [(start..end, None)].into_iter().chain(repeated)
        })
    }

    /// The place and the turn of each step that runs, in order.
    pub fn unrolled(&self, eval: impl Fn(Expr) -> i64) -> impl Iterator<Item = (usize, i64)> {
        self.stretches().flat_map(move |(places, repeat)| {
            let turns = 0..repeat.map_or(1, |repeat| eval(repeat.count));
            turns.flat_map(move |turn| places.clone().map(move |place| (place, turn)))
        })
    }

    fn map_steps<T>(
        self,
        translate: &mut impl FnMut(Vec<S>, Option<&Repeat>) -> Vec<T>,
    ) -> Routine<T> {
        let stretches: Vec<_> =
            self.stretches().map(|(places, own)| (places, own.cloned())).collect();
        let (mut old, mut steps, mut repeats) = (self.steps.into_iter(), Vec::new(), Vec::new());
        for (places, repeat) in stretches {
            let start = steps.len();
            steps.extend(translate(old.by_ref().take(places.len()).collect(), repeat.as_ref()));
            repeats.extend(repeat.map(|repeat| Repeat { steps: start..steps.len(), ..repeat }));
        }
        let Routine { arena_bytes, reads, writes, .. } = self;
        Routine { steps, repeats, arena_bytes, reads, writes }
    }
}

/// Where a buffer starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Location {
    Input(usize),
    Output(usize),
    State(usize),
    /// This many bytes into the arena.
    Arena(Expr),
}

/// One use of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub kernel: usize,
    /// One for each of the kernel's bindings.
    pub buffers: Vec<Location>,
    pub immediates: Vec<i64>,
    pub exchange: Exchange,
    pub cost: Cost,
}

/// What a step has to do with other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Exchange {
    #[default]
    None,
    /// In place of running its kernel, it averages this many floats of its one buffer in place. It is alone in
    /// its wave, and later steps may go on meanwhile.
    Average(Expr),
    /// It waits for the averages so far.
    Awaits,
}

/// Calls that do not depend on each other, and so may share a launch.
pub type Wave = Vec<Call>;

/// What a piece of work amounts to, for profiles and budgets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub bytes: Expr,
    pub flops: Expr,
    pub sites: Vec<u32>,
    /// What `flops` are operations on.
    pub precision: Precision,
    /// The bytes of the temporaries that are alive meanwhile.
    pub live_bytes: Expr,
    /// The floating-point buffers of which it stores some or all.
    pub written: Vec<Region>,
}

/// A whole buffer, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub location: Location,
    pub dtype: DType,
    pub bytes: Expr,
}

impl Cost {
    pub const NONE: Cost = Cost {
        bytes: Expr::ZERO,
        flops: Expr::ZERO,
        sites: Vec::new(),
        precision: Precision::F32,
        live_bytes: Expr::ZERO,
        written: Vec::new(),
    };

    /// Adds work of the same wave, which is one of `parts` launches that together cost `whole`.
    pub fn join(&mut self, whole: &Cost, parts: i64) {
        self.bytes = self.bytes + whole.bytes / parts;
        self.flops = self.flops + whole.flops / parts;
        self.sites.extend(&whole.sites);
        (self.precision, self.live_bytes) = (whole.precision, whole.live_bytes);
        self.written.extend(&whole.written);
    }
}

/// A CUDA kernel launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The translation unit that holds the function.
    pub unit: usize,
    pub function: String,
    /// The grid has one axis. A launch of no blocks is skipped.
    pub blocks: Expr,
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// Blocks per cluster; 1 for no clusters.
    pub cluster: u32,
    /// The kernel waits for its predecessor itself, so it may be launched early.
    pub dependent: bool,
    /// The fields of the kernel's one parameter, a struct with C's layout.
    pub arguments: Vec<Argument>,
    pub exchange: Exchange,
    pub cost: Cost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Argument {
    Pointer(Location),
    /// A pointer to the model's fault word.
    Fault,
    /// An i64.
    Integer(Expr),
    /// 128 bytes, aligned to 64, from `cuTensorMapEncodeTiled`.
    TensorMap(TensorMap),
}

/// A tiled view for the tensor memory accelerator. Reads outside it give zeros.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorMap {
    pub location: Location,
    pub offset_bytes: Expr,
    pub dtype: DType,
    /// Innermost axis first.
    pub sizes: Vec<Expr>,
    /// For every axis but the innermost.
    pub stride_bytes: Vec<Expr>,
    pub tile: Vec<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
}

impl<S> Plan<S> {
    /// The plan with one routine for each entry point: that for a rank among others, or alone.
    pub fn settled(mut self, is_joint: bool) -> Plan<S> {
        let others = self.entries.split_off(self.entries.len() - self.joint.len());
        self.joint.retain(|_| is_joint);
        for (&entry, routine) in self.joint.iter().zip(others) {
            self.entries[entry] = routine;
        }
        self
    }

    /// The same plan with its steps translated, one straight stretch at a time.
    pub fn map_steps<T>(self, mut translate: impl FnMut(Vec<S>) -> Vec<T>) -> Plan<T> {
        self.map_stretches(|steps, _| translate(steps))
    }

    /// [`map_steps`](Self::map_steps) for a translation that needs to know how a stretch repeats.
    pub fn map_stretches<T>(
        self,
        mut translate: impl FnMut(Vec<S>, Option<&Repeat>) -> Vec<T>,
    ) -> Plan<T> {
        let mut routine = |routine: Routine<S>| routine.map_steps(&mut translate);
        Plan {
            derived: self.derived,
            inits: self.inits.into_iter().map(&mut routine).collect(),
            refresh: routine(self.refresh),
            entries: self.entries.into_iter().map(&mut routine).collect(),
            joint: self.joint,
        }
    }
}
