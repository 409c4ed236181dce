//! What a kind of device must provide.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;

use tensorweld_ir::plan::{Location, Plan, Routine};
use tensorweld_ir::{Atom, Expr, Schema};

use crate::embed::Program;
use crate::memory::{Buffer, Memory};
use crate::report::{Limits, Summary};
use crate::{Ranks, Result};

/// A place in a device's memory.
pub(crate) type Address = usize;

pub(crate) trait Backend: Send + Sync {
    /// The text that names this device, such as `cuda:1`. Equal ones can read each other's memory.
    fn id(&self) -> &str;

    /// The hardware, for people.
    fn name(&self) -> &str;

    /// Where arrays that belong to no model live.
    fn memory(&self) -> &Arc<Memory>;

    /// What it can do at best, if that is known. Finding out may take a fraction of a second.
    fn limits(&self) -> Option<Limits>;

    #[cfg(feature = "tune")]
    fn card(&self) -> Option<Card> {
        None
    }

    fn load(&self, program: &'static Program, options: &Options) -> Result<Loaded>;
}

/// What the tuner must know of a GPU.
#[cfg(feature = "tune")]
pub(crate) struct Card {
    pub is_hopper: bool,
    pub processors: i64,
}

/// A program that is ready to run, on a queue of its own.
pub(crate) struct Loaded {
    pub executor: Box<dyn Executor>,
    pub memory: Arc<Memory>,
    /// The executor's plan, in terms that no backend owns.
    pub outline: Arc<Plan<Summary>>,
}

/// Work that a device does in order, and the memory that the work uses.
pub(crate) trait Queue: Any + Send + Sync {
    /// Whether work is finished by the time that it has been queued.
    fn is_synchronous(&self) -> bool;

    /// `bytes` is not zero. The result has the plan's alignment, and unspecified contents.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Frees memory, after the queued work that may use it.
    ///
    /// # Safety
    /// The arguments must be those of a live allocation of this queue's.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// It may spoil the rest of the last 32-bit word, so a tensor's pieces are written in order.
    ///
    /// # Safety
    /// The destination must lie within a live allocation that no other queue is using.
    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Waits for the queued work, and then copies.
    ///
    /// # Safety
    /// The source must lie within a live allocation that no other queue is writing.
    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()>;

    /// Starts to copy the first bytes of an allocation, if this queue's host may be unable to wait.
    ///
    /// # Safety
    /// As for `read`.
    unsafe fn fetch(&self, _address: Address, _length: usize) -> Result<Option<Fetch>> {
        Ok(None)
    }

    fn synchronize(&self) -> Result<()>;

    /// Makes this queue's later work wait for what `other`, of the same device, holds now.
    fn wait_for(&self, other: &dyn Queue) -> Result<()>;

    /// The end of what it holds now. None if it never makes the host wait.
    fn mark(&self) -> Result<Option<Box<dyn Mark>>> {
        Ok(None)
    }
}

/// Bytes on their way to the host.
pub(crate) type Fetch = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

/// A point in a [`Queue`].
pub(crate) trait Mark: Send + Sync {
    /// Waits for the work before it, and then copies.
    ///
    /// # Safety
    /// The source must lie within a live allocation.
    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()>;
}

/// Runs one program's routines.
pub(crate) trait Executor: Send {
    /// Makes each of an entry point's host inputs readable by its next run, and sets its address.
    fn stage(
        &mut self,
        entry: usize,
        inputs: &[Option<&[u8]>],
        addresses: &mut [Address],
    ) -> Result<()>;

    /// Queues a routine.
    ///
    /// # Safety
    /// Each buffer that the routine uses must be in the frame, be as large as the plan says for
    /// the frame's sizes, and stay allocated until the queue has run it.
    unsafe fn run(&mut self, routine: RoutineId, frame: &Frame) -> Result<()>;

    /// Queues the step at this place, for the frame's turn.
    ///
    /// # Safety
    /// As for `run`, and the steps before it must have been queued.
    unsafe fn run_step(&mut self, routine: RoutineId, place: usize, frame: &Frame) -> Result<()>;

    /// Like `run`, but waits, and gives each launch with its microseconds.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn profile(&mut self, routine: RoutineId, frame: &Frame) -> Result<Vec<(Summary, f64)>>;
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Those that the model averages with.
    pub ranks: Option<Ranks>,
    // Switches for tests and benchmarks.
    pub plain_launches: bool,
    pub portable_tier: bool,
    pub compile_at_run_time: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoutineId {
    Init(usize),
    Refresh,
    Entry(EntryRoutine),
}

/// The routine that one call of an entry point runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryRoutine {
    pub entry: usize,
    /// A place in the plan's size classes.
    pub class: Option<usize>,
}

impl EntryRoutine {
    pub fn for_sizes<S>(plan: &Plan<S>, entry: usize, sizes: Sizes) -> EntryRoutine {
        EntryRoutine { entry, class: plan.class_of(entry, &|name| sizes.of(name)) }
    }

    pub fn of<S>(self, plan: &Plan<S>) -> &Routine<S> {
        plan.routine(self.entry, self.class)
    }
}

impl RoutineId {
    pub fn of<S>(self, plan: &Plan<S>) -> &Routine<S> {
        match self {
            RoutineId::Init(group) => &plan.inits[group],
            RoutineId::Refresh => &plan.refresh,
            RoutineId::Entry(own) => own.of(plan),
        }
    }
}

/// A value for each of a schema's run-time sizes.
#[derive(Clone, Copy)]
pub(crate) struct Sizes<'a> {
    pub schema: &'a Schema,
    pub values: &'a [i64],
}

impl Sizes<'_> {
    pub fn index(schema: &Schema, name: &str) -> Option<usize> {
        schema.sizes.iter().position(|size| size.name == name)
    }

    pub fn eval(self, expr: Expr) -> i64 {
        expr.eval_sizes(&|name| self.of(name))
    }

    fn of(self, name: &str) -> i64 {
        Sizes::index(self.schema, name).map_or(0, |i| self.values[i])
    }

    /// The value of something that cannot be negative.
    pub fn count(self, expr: Expr) -> usize {
        usize::try_from(self.eval(expr).max(0)).unwrap_or(usize::MAX)
    }
}

/// Everything that one run of a routine works on.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub sizes: Sizes<'a>,
    pub inputs: &'a [Address],
    pub outputs: &'a [Address],
    pub states: &'a [Address],
    pub tables: &'a [Buffer],
    pub arena: Address,
    pub fault: Address,
    /// Which turn of a loop is running.
    pub turn: i64,
}

impl Frame<'_> {
    /// The value of something that may use the turn.
    pub fn eval(&self, expr: Expr) -> i64 {
        expr.eval(&|atom| match atom {
            Atom::Size { name, .. } => self.sizes.of(name.0),
            _ => self.turn,
        })
    }

    pub fn address(&self, location: Location) -> Address {
        match location {
            Location::Input(index) => self.inputs[index],
            Location::Output(index) => self.outputs[index],
            Location::State(index) => self.states[index],
            Location::Table(index) => self.tables[index].address(),
            Location::Arena(offset) => self.arena + self.eval(offset) as usize,
        }
    }
}
