//! What the runtime executes: data, made once per target.

use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{DType, Expr, Precision, SizeClass, TensorSpec, Var};

/// Every buffer, and every offset into the arena, is aligned to this many bytes.
pub const ALIGNMENT: i64 = 256;

/// A model's routines for one target, each a list of that target's steps `S`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan<S> {
    /// State that is a function of other state, numbered after the schema's. It is never saved.
    pub derived: Vec<TensorSpec>,
    /// For each derived state, the states that it is made from.
    pub sources: Vec<Vec<usize>>,
    /// Constant data, as little-endian words.
    pub tables: Vec<Vec<u64>>,
    /// For each state group, the routine that fills it. It reads the seed alone.
    pub inits: Vec<Routine<S>>,
    /// Recomputes the derived state. It must run after anything but an entry point has written a
    /// state that it reads; entry points keep the derived state current themselves.
    pub refresh: Routine<S>,
    /// One for each entry point, and then one for each of `joint`.
    pub entries: Vec<Routine<S>>,
    /// The entry points that have another routine for when there are other ranks.
    pub joint: Vec<usize>,
    /// A call runs the first of its entry point's that contains it, in place of the one in `entries`.
    pub classes: Vec<ClassRoutine<S>>,
}

/// An entry point's routine for the calls of one size class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassRoutine<S> {
    pub entry: usize,
    pub class: SizeClass,
    pub routine: Routine<S>,
}

/// Steps that run one after another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routine<S> {
    pub steps: Vec<S>,
    /// In order of their first steps. They nest, and one comes before those inside it.
    pub repeats: Vec<Repeat>,
    pub arena_bytes: Expr,
    /// The states it reads and those it writes, derived ones included.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
    pub cliffs: Vec<Cliff>,
}

/// A place where the compiler fell back on something much slower.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cliff {
    pub site: u32,
    /// What happened, and what to change.
    pub message: String,
}

/// Steps, at least one, that run `count` times in a row. Their offsets into the arena may use
/// [`Var::Turn`](crate::Var::Turn), which counts how often the step has run in this call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repeat {
    pub steps: Range<usize>,
    pub count: Expr,
}

impl<S> Routine<S> {
    /// How often the step at this place runs.
    pub fn turns(&self, place: usize) -> Expr {
        let around = self.repeats.iter().filter(|repeat| repeat.steps.contains(&place));
        around.fold(Expr::ONE, |turns, repeat| turns * repeat.count)
    }

    /// The place and the turn of each step that runs, in order.
    pub fn unrolled(&self, eval: impl Fn(Expr) -> i64) -> impl Iterator<Item = (usize, i64)> {
        let looped = self.repeats.iter().map(|repeat| repeat.steps.end).max().unwrap_or(0);
        let mut order = Vec::new();
        unroll(0..looped, &self.repeats, 0, &eval, &mut order);
        order.into_iter().chain((looped..self.steps.len()).map(|place| (place, 0)))
    }

    fn map_steps<T>(self, translate: &mut impl FnMut(Vec<S>) -> Vec<T>) -> Routine<T> {
        let bounds = self.repeats.iter().flat_map(|repeat| [repeat.steps.start, repeat.steps.end]);
        let mut ends = Vec::from_iter(bounds.chain([self.steps.len()]));
        ends.sort_unstable();
        ends.dedup();
        let mut moved = FxHashMap::default();
        let (mut old, mut steps, mut start) = (self.steps.into_iter(), Vec::new(), 0);
        for end in ends {
            steps.extend(translate(old.by_ref().take(end - start).collect()));
            moved.insert(end, steps.len());
            start = end;
        }
        let Routine { mut repeats, arena_bytes, reads, writes, cliffs, .. } = self;
        for Repeat { steps, .. } in &mut repeats {
            *steps = moved[&steps.start]..moved[&steps.end];
        }
        Routine { steps, repeats, arena_bytes, reads, writes, cliffs }
    }
}

/// Adds one turn of `places`, within which all of `repeats` lie.
fn unroll(
    mut places: Range<usize>,
    mut repeats: &[Repeat],
    turn: i64,
    eval: &dyn Fn(Expr) -> i64,
    order: &mut Vec<(usize, i64)>,
) {
    while let [Repeat { steps, count }, rest @ ..] = repeats {
        order.extend((places.start..steps.start).map(|place| (place, turn)));
        let (inside, later) =
            rest.split_at(rest.partition_point(|own| own.steps.start < steps.end));
        let count = eval(*count);
        (0..count).for_each(|own| unroll(steps.clone(), inside, turn * count + own, eval, order));
        (places.start, repeats) = (steps.end, later);
    }
    order.extend(places.map(|place| (place, turn)));
}

/// Where a buffer starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Location {
    Input(usize),
    Output(usize),
    State(usize),
    Table(usize),
    /// This many bytes into the arena.
    Arena(Expr),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Location::Input(number) => write!(f, "input{number}"),
            Location::Output(number) => write!(f, "output{number}"),
            Location::State(number) => write!(f, "state{number}"),
            Location::Table(number) => write!(f, "table{number}"),
            Location::Arena(offset) => write!(f, "arena + {offset}"),
        }
    }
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

impl Call {
    /// Every place that it names.
    pub fn locations_mut(&mut self) -> impl Iterator<Item = &mut Location> {
        let written = self.cost.written.iter_mut().map(|region| &mut region.location);
        let starts = self.cost.caches.iter_mut().map(|cache| &mut cache.start);
        self.buffers.iter_mut().chain(written).chain(starts)
    }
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
    /// `bytes` and `flops` count these as full.
    pub caches: Vec<Cache>,
}

/// Keys and values of which attention reads only the filled part.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// The first query's position is the i64 at `offset` of this buffer, and `pitch` further on for
    /// each further one of the `starts`. The costs are those of one of them.
    pub start: Location,
    pub offset: Expr,
    pub pitch: Expr,
    pub starts: Expr,
    pub queries: Expr,
    pub slots: Expr,
    pub bytes_per_slot: Expr,
    pub flops_per_slot: Expr,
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
        caches: Vec::new(),
    };

    /// Adds work of the same wave, which is one of `parts` launches that together cost `whole`.
    pub fn join(&mut self, whole: &Cost, parts: i64) {
        self.bytes = self.bytes + whole.bytes / parts;
        self.flops = self.flops + whole.flops / parts;
        self.sites.extend(&whole.sites);
        (self.precision, self.live_bytes) = (whole.precision, whole.live_bytes);
        self.written.extend(&whole.written);
        self.caches.extend(&whole.caches);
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

impl Launch {
    /// Gives a persistent kernel its share of a GPU with this many multiprocessors.
    pub fn fill_processors(&mut self, count: i64) {
        self.blocks = self.blocks.with(Var::Processors, count.into());
        for argument in &mut self.arguments {
            if let Argument::Integer(value) = argument {
                *value = value.with(Var::Processors, count.into());
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Argument {
    Pointer(Location),
    /// A pointer to the model's fault word. The word after it is a counter, which a kernel may use if it
    /// leaves it at zero.
    Fault,
    /// An i64.
    Integer(Expr),
    /// 128 bytes, aligned to 64, from `cuTensorMapEncodeTiled`.
    TensorMap(TensorMap),
}

/// A tiled view for the tensor memory accelerator. Reads outside it give zeros, and f32 elements are
/// rounded to tf32.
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

/// How many storage buffers a shader can have on every WebGPU adapter.
pub const SURE_BUFFERS: u32 = 8;

/// A WebGPU dispatch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dispatch {
    pub shader: usize,
    pub name: String,
    /// It is for the adapters on which a shader can have so many storage buffers.
    pub adapters: Range<u32>,
    /// How large it needs the arena to be, if that is more than the routine says.
    pub arena_bytes: Expr,
    /// A dispatch of no workgroups is skipped.
    pub groups: Expr,
    /// Where each of the shader's storage buffers starts, or what is averaged.
    pub buffers: Vec<Location>,
    /// The i32s of its uniform buffer. They may use [`Var::Turn`].
    pub arguments: Vec<Expr>,
    /// What must fit in 32 bits, and does not at every size.
    pub wide: Vec<Expr>,
    pub exchange: Exchange,
    pub cost: Cost,
}

/// A WGSL module. Its bindings are the arguments, the fault word, and then its storage buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shader {
    pub source: String,
    /// One that gives the same results sooner, on an adapter with the feature.
    pub better: Option<(Feature, String)>,
    /// How many i32s it is given.
    pub arguments: usize,
    pub fault: FaultUse,
    /// For each storage buffer.
    pub writes: Vec<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Feature {
    Subgroups,
    F16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FaultUse {
    None,
    /// As a uniform buffer, which spares a storage buffer.
    Reads,
    Raises,
}

impl<S> Plan<S> {
    /// The place in `classes` of a call with these sizes, if it is in one.
    pub fn class_of(&self, entry: usize, size: &dyn Fn(&str) -> i64) -> Option<usize> {
        self.classes.iter().position(|own| own.entry == entry && own.class.contains(size))
    }

    /// The routine for an entry point's calls in this [class](Self::class_of).
    pub fn routine(&self, entry: usize, class: Option<usize>) -> &Routine<S> {
        class.map_or(&self.entries[entry], |class| &self.classes[class].routine)
    }

    pub fn routines(&self) -> impl Iterator<Item = &Routine<S>> {
        let classes = self.classes.iter().map(|own| &own.routine);
        self.inits.iter().chain([&self.refresh]).chain(&self.entries).chain(classes)
    }

    /// The plan with one routine for each entry point: that for a rank among others, or alone.
    ///
    /// One that averages over ranks has no classes. Ranks whose sizes differ would choose different
    /// ones, and those need not make the same exchanges in the same order.
    pub fn settled(mut self, is_joint: bool) -> Plan<S> {
        let others = self.entries.split_off(self.entries.len() - self.joint.len());
        self.joint.retain(|_| is_joint);
        for (&entry, routine) in self.joint.iter().zip(others) {
            self.entries[entry] = routine;
        }
        self.classes.retain(|own| !self.joint.contains(&own.entry));
        self
    }

    /// The same plan with its steps translated, one straight stretch at a time.
    pub fn map_steps<T>(self, mut translate: impl FnMut(Vec<S>) -> Vec<T>) -> Plan<T> {
        let mut routine = |routine: Routine<S>| routine.map_steps(&mut translate);
        Plan {
            derived: self.derived,
            sources: self.sources,
            tables: self.tables,
            inits: self.inits.into_iter().map(&mut routine).collect(),
            refresh: routine(self.refresh),
            entries: self.entries.into_iter().map(&mut routine).collect(),
            joint: self.joint,
            classes: Vec::from_iter(self.classes.into_iter().map(|own| ClassRoutine {
                entry: own.entry,
                class: own.class,
                routine: routine(own.routine),
            })),
        }
    }
}
