//! A program with its state, on a device: the untyped core of every model.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tensorweld_ir::plan::Plan;
use tensorweld_ir::{DType, Expr, Role, Schema};

use crate::array::{Storage, Untyped};
use crate::backend::{Address, EntryRoutine, Executor, Frame, Loaded, Options, RoutineId, Sizes};
use crate::embed::{Program, parse};
use crate::engine::{Sink, Source};
use crate::fault::{Faults, Verdict};
use crate::finite::Search;
use crate::input::{Argument, Data, byte_count};
use crate::memory::{Buffer, Memory, PIECE, host_bytes, host_vec};
use crate::report::{LaunchProfile, Summary, launches};
use crate::shapes::Shapes;
use crate::state::{States, WEIGHTS, with_role};
use crate::{Device, Error, ErrorKind, Result};

pub(crate) struct Machine {
    pub schema: Arc<Schema>,
    pub device: Device,
    pub outline: Arc<Plan<Summary>>,
    pub memory: Arc<Memory>,
    /// While this is set, calls are timed into it.
    pub profile: Option<Vec<LaunchProfile>>,
    /// While this is set, calls look for NaNs and are not timed.
    pub checks_finite: bool,
    /// Each tap's latest value.
    pub taps: HashMap<String, (DType, Untyped)>,
    program: &'static Program,
    options: Options,
    /// What `#[init]` draws from, however late a group is first used.
    first_seed: u64,
    executor: Box<dyn Executor>,
    states: States,
    /// The states that a checkpoint has yet to give values.
    blanks: BTreeSet<usize>,
    tables: Vec<Buffer>,
    arena: Option<Buffer>,
    faults: Arc<Faults>,
    /// For each entry point.
    last_calls: Vec<Option<Arc<SizedCall>>>,
}

/// What follows from the shapes of a call's arguments.
struct SizedCall {
    shapes: Shapes,
    routine: EntryRoutine,
    arena_bytes: usize,
}

impl Machine {
    pub fn new(
        program: &'static Program,
        device: &Device,
        seed: u64,
        options: Options,
    ) -> Result<Machine> {
        let schema: Arc<Schema> = Arc::new(parse(program.schema)?);
        let Loaded { executor, memory, outline } = device.backend()?.load(program, &options)?;
        if options.ranks.is_some() && outline.joint.is_empty() {
            return Err(Error::input(
                "no entry point of this model calls `all_reduce`, so its ranks would drift apart; \
                 step its optimizer with `loss.backward().all_reduce()`",
            ));
        }
        let upload = |words: &Vec<u64>| {
            let buffer = memory.allocate(size_of_val(&words[..]))?;
            buffer
                .write(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
                .map(|()| buffer)
        };
        Ok(Machine {
            device: device.clone(),
            profile: None,
            checks_finite: false,
            taps: HashMap::new(),
            program,
            options,
            first_seed: seed,
            executor,
            states: States::new(&schema, &outline, memory.clone()),
            blanks: (0..schema.states.len()).filter(|&own| schema.states[own].is_blank).collect(),
            tables: outline.tables.iter().map(upload).collect::<Result<_>>()?,
            arena: None,
            faults: Faults::new(&memory, schema.clone())?,
            last_calls: vec![None; schema.entries.len()],
            outline,
            memory,
            schema,
        })
    }

    /// Queues a call to an entry point.
    pub fn call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>> {
        self.queue_call(entry, arguments)
            .map_err(|error| error.during(format_args!("`{}`", self.schema.entries[entry].name)))
    }

    fn queue_call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>> {
        let SizedCall { shapes, routine: id, arena_bytes } = &*self.sized(entry, arguments)?;
        let outline = self.outline.clone();
        let routine = id.of(&outline);
        self.states.check_writable(routine.writes.iter().copied())?;
        self.check_loaded(&routine.reads)?;
        self.prepare(routine.reads.iter().chain(&routine.writes).copied())?;

        let inputs = self.inputs(entry, arguments)?;
        let signature = &self.schema.entries[entry];
        let specs = signature.outputs.iter().chain(&signature.taps).zip(&shapes.outputs);
        let results: Vec<Buffer> = specs
            .map(|(spec, shape)| self.memory.recycled(byte_count(spec.dtype, shape)))
            .collect::<Result<_>>()?;
        let outputs: Vec<Address> = results.iter().map(Buffer::address).collect();

        // If the call fails, an earlier one's values must not pass for its own.
        signature.taps.iter().for_each(|tap| drop(self.taps.remove(&tap.name)));
        self.reserve_arena(*arena_bytes)?;
        // SAFETY: the inputs were checked against these sizes and the outputs were made for them;
        // the states are prepared and the arena is reserved.
        let queued = unsafe { self.run(RoutineId::Entry(*id), &shapes.sizes, &inputs, &outputs) };
        // A bad index is the cause of whatever followed it.
        let verdict = queued.or_else(|error| match error.kind() {
            ErrorKind::NotANumber => self.faults.check().and(Err(error)),
            _ => Err(error),
        })?;
        if self.memory.queue.is_synchronous() {
            verdict.wait()?;
        }
        let array = |(buffer, shape): (Buffer, &Arc<[usize]>)| Untyped {
            storage: Storage::Local { buffer: Arc::new(buffer), verdict: Some(verdict.clone()) },
            shape: shape.clone(),
            device: self.device.clone(),
        };
        let mut arrays = results.into_iter().zip(&shapes.outputs).map(array);
        let signature = &self.schema.entries[entry];
        let returned = arrays.by_ref().take(signature.outputs.len()).collect();
        let tapped = signature.taps.iter().zip(arrays);
        self.taps.extend(tapped.map(|(spec, array)| (spec.name.clone(), (spec.dtype, array))));
        Ok(returned)
    }

    fn sized(&mut self, entry: usize, arguments: &[Argument]) -> Result<Arc<SizedCall>> {
        if let Some(last) =
            self.last_calls[entry].as_ref().filter(|last| last.shapes.fit(arguments))
        {
            return Ok(last.clone());
        }
        let shapes = Shapes::infer(&self.schema, &self.schema.entries[entry], arguments)?;
        let sizes = Sizes { schema: &self.schema, values: &shapes.sizes };
        let routine = EntryRoutine::for_sizes(&self.outline, entry, sizes);
        let arena_bytes = sizes.count(routine.of(&self.outline).arena_bytes);
        let call = Arc::new(SizedCall { shapes, routine, arena_bytes });
        Ok(self.last_calls[entry].insert(call).clone())
    }

    /// The steps of the entry point's last call, or before that of a call at its bounds.
    pub fn kernel_count(&self, entry: usize) -> usize {
        let class = self.last_calls[entry].as_ref().and_then(|last| last.routine.class);
        self.outline.routine(entry, class).steps.len()
    }

    fn inputs(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Address>> {
        let mut addresses = vec![0; arguments.len()];
        let mut on_host = vec![None; arguments.len()];
        for (input, argument) in arguments.iter().enumerate() {
            match argument.data {
                Data::Device(Untyped {
                    storage: Storage::Local { buffer, .. }, device, ..
                }) if *device == self.device => {
                    addresses[input] = buffer.lend(&self.memory.queue)?;
                }
                Data::Device(array) => {
                    let name = &self.schema.entries[entry].inputs[input].name;
                    return Err(array.misplaced(name, &self.device));
                }
                _ => {
                    on_host[input] = Some(argument.check_length().map(|()| argument.host_bytes())?)
                }
            }
        }
        self.executor.stage(entry, &on_host, &mut addresses)?;
        Ok(addresses)
    }

    fn reserve_arena(&mut self, mut bytes: usize) -> Result<()> {
        // An arena that moved would have one rank make its graphs again, without the others.
        if self.options.ranks.is_some() && self.arena.is_none() {
            bytes = (self.outline.routines())
                .fold(bytes, |most, own| most.max(own.arena_bytes.upper_bound().max(0) as usize));
        }
        let held = self.arena.as_ref().map_or(0, Buffer::length);
        if bytes > held {
            self.arena = None;
            // Room to spare keeps a size that creeps up from reallocating on every call.
            let roomy = self.memory.allocate(bytes.max(held + held / 4));
            self.arena = Some(roomy.or_else(|_| self.memory.allocate(bytes))?);
        }
        Ok(())
    }

    /// # Safety
    /// The inputs, outputs, states and arena must be what the routine needs at these sizes.
    unsafe fn run(
        &mut self,
        routine: RoutineId,
        sizes: &[i64],
        inputs: &[Address],
        outputs: &[Address],
    ) -> Result<Verdict> {
        let frame = Frame {
            turn: 0,
            sizes: Sizes { schema: &self.schema, values: sizes },
            inputs,
            outputs,
            states: self.states.addresses(),
            tables: &self.tables,
            arena: self.arena.as_ref().map_or(0, Buffer::address),
            fault: self.faults.address(),
        };
        // SAFETY: the caller vouches for the frame, and a buffer's memory is not freed or reused
        // ahead of the work in its queue.
        self.faults.watch(sizes, || unsafe {
            match (&mut self.profile, routine) {
                (_, RoutineId::Entry(call)) if self.checks_finite => {
                    let (executor, queue) = (&mut *self.executor, &*self.memory.queue);
                    Search { executor, queue, plan: &self.outline, call, frame: &frame }.run()
                }
                (Some(profile), RoutineId::Entry(call)) => {
                    let timed = self.executor.profile(routine, &frame)?;
                    profile.extend(launches(timed, &self.outline, call, frame.sizes));
                    Ok(())
                }
                _ => self.executor.run(routine, &frame),
            }
        })
    }

    /// Fails if one of the states, or what it is derived from, is still blank.
    fn check_loaded(&self, states: &[usize]) -> Result<()> {
        let is_read = |blank: &usize| {
            states.iter().any(|state| match state.checked_sub(self.schema.states.len()) {
                Some(derived) => self.outline.sources[derived].contains(blank),
                None => state == blank,
            })
        };
        self.blanks.iter().copied().find(is_read).map_or(Ok(()), |state| {
            let name = &self.schema.states[state].tensor.name;
            let message =
                format!("`{name}` is imported, and has no value until a checkpoint gives it one");
            Err(Error::new(ErrorKind::Checkpoint, message))
        })
    }

    /// Gives each of the states its value, if it has none yet.
    fn prepare(&mut self, states: impl IntoIterator<Item = usize>) -> Result<()> {
        for state in states {
            if self.states.is_valid(state) {
                continue;
            }
            match self.schema.states.get(state).map(|spec| spec.role) {
                Some(Role::Group(group)) => self.initialise(group)?,
                Some(Role::Seed) => {
                    let seed = self.first_seed.to_ne_bytes();
                    let own = self.salted(state, &seed).into_owned();
                    self.states.buffer(state)?.write(&own)?
                }
                Some(Role::Draws) => self.states.buffer(state)?.write(&0i64.to_ne_bytes())?,
                None => self.refresh()?,
            }
            self.states.set_valid([state], true);
        }
        Ok(())
    }

    fn initialise(&mut self, group: usize) -> Result<()> {
        let mut current_seeds = Vec::new();
        for state in self.outline.inits[group].reads.clone() {
            if self.schema.states.get(state).is_some_and(|spec| spec.role == Role::Seed) {
                self.prepare([state])?;
                current_seeds.push((state, self.states.buffer(state)?.read()?));
                self.states.buffer(state)?.write(&self.first_seed.to_ne_bytes())?;
            }
        }
        let filled =
            self.fill(RoutineId::Init(group), &with_role(&self.schema, Role::Group(group)));
        for (state, seed) in current_seeds {
            self.states.buffer(state)?.write(&seed)?;
        }
        filled
    }

    fn refresh(&mut self) -> Result<()> {
        self.prepare(self.sources_of_derived())?;
        self.fill(RoutineId::Refresh, &self.derived().collect::<Vec<_>>())
    }

    /// Runs a routine that has no arguments and gives `states` their values.
    fn fill(&mut self, id: RoutineId, states: &[usize]) -> Result<()> {
        // A fault that is still set would stop these writes too.
        self.faults.check()?;
        let outline = self.outline.clone();
        let routine = id.of(&outline);
        for &state in states.iter().chain(&routine.reads).chain(&routine.writes) {
            self.states.buffer(state)?;
        }
        let sizes = vec![0; self.schema.sizes.len()];
        self.reserve_arena(
            Sizes { schema: &self.schema, values: &sizes }.count(routine.arena_bytes),
        )?;
        // SAFETY: the routine takes no inputs, outputs or sizes, and the rest was just allocated.
        unsafe { self.run(id, &sizes, &[], &[]) }?.wait()?;
        // Initialising can take far more room than any entry point.
        if self.options.ranks.is_none() && routine.arena_bytes != Expr::ZERO {
            self.arena = None;
        }
        self.states.set_valid(states.iter().copied(), true);
        Ok(())
    }

    fn derived(&self) -> std::ops::Range<usize> {
        self.schema.states.len()..self.states.count()
    }

    fn sources_of_derived(&self) -> Vec<usize> {
        self.outline
            .refresh
            .reads
            .iter()
            .copied()
            .filter(|state| !self.derived().contains(state))
            .collect()
    }

    /// Waits for every call so far, and reports a bad index that any of them met.
    pub fn sync(&self) -> Result<()> {
        self.faults.check()?;
        self.memory.queue.synchronize()
    }

    /// The bytes of one of the schema's states.
    pub fn read(&mut self, state: usize) -> Result<Vec<u8>> {
        let bytes = self.readable(state)?.read()?;
        Ok(match self.salted(state, &bytes) {
            Cow::Owned(salted) => salted,
            Cow::Borrowed(_) => bytes,
        })
    }

    /// Like `read`, but needs the host's memory for only a piece at a time.
    pub fn stream(&mut self, state: usize, sink: &mut Sink) -> Result<()> {
        let buffer = self.readable(state)?;
        let mut room = host_bytes(buffer.length().min(PIECE))?;
        for start in (0..buffer.length()).step_by(PIECE) {
            let piece = &mut room[..PIECE.min(buffer.length() - start)];
            buffer.read_at(start, piece)?;
            sink(&self.salted(state, piece))?;
        }
        Ok(())
    }

    fn readable(&mut self, state: usize) -> Result<Arc<Buffer>> {
        self.faults.check()?;
        self.check_loaded(&[state])?;
        self.prepare([state])?;
        self.states.buffer(state).cloned()
    }

    /// Turns a job's seed into this rank's, or back. Any other state stays as it is.
    fn salted<'b>(&self, state: usize, bytes: &'b [u8]) -> Cow<'b, [u8]> {
        match &self.options.ranks {
            Some(ranks) if self.schema.states[state].role == Role::Seed => {
                bytes.iter().zip(ranks.salt().to_ne_bytes()).map(|(a, b)| a ^ b).collect()
            }
            _ => bytes.into(),
        }
    }

    /// Replaces some of the schema's states, or none of them if `source` fails.
    ///
    /// States that have not been used yet take their pieces at once, since they can simply be
    /// initialised again. New bytes for the others wait on the host until all have come.
    pub fn write(&mut self, states: &[usize], source: &Source<'_>) -> Result<()> {
        let is_unused = Vec::from_iter((0..self.states.count()).map(|s| !self.states.is_valid(s)));
        let mut write = || {
            self.make_writable(states)?;
            let mut waiting = Vec::new();
            for (place, &state) in states.iter().enumerate() {
                let (buffer, mut start) = (self.states.buffer(state)?.clone(), 0);
                if is_unused[state] {
                    source(place, &mut |piece| {
                        start += piece.len();
                        buffer.write_at(start - piece.len(), &self.salted(state, piece))
                    })?;
                } else {
                    let mut bytes = host_vec(buffer.length()).map_err(|error| {
                        error.during("a model that has run needs room for a second copy")
                    })?;
                    source(place, &mut |piece| {
                        bytes.extend_from_slice(piece);
                        Ok(())
                    })?;
                    waiting.push((state, bytes));
                }
            }
            self.commit(states, &waiting)
        };
        write().inspect_err(|_| {
            self.states.set_valid((0..is_unused.len()).filter(|&state| is_unused[state]), false);
        })
    }

    /// Like `write`, for bytes that are all at hand.
    pub fn replace(&mut self, values: &[(usize, &[u8])]) -> Result<()> {
        let states = Vec::from_iter(values.iter().map(|&(state, _)| state));
        self.make_writable(&states)?;
        self.commit(&states, values)
    }

    /// Does whatever can fail, short of the device itself, before the first write to these states.
    fn make_writable(&mut self, states: &[usize]) -> Result<()> {
        self.faults.check()?;
        self.states.check_writable(states.iter().copied())?;
        // A group is initialised as a whole, so that must not come after a write to part of it.
        let mut is_written = vec![false; self.schema.states.len()];
        states.iter().for_each(|&state| is_written[state] = true);
        for group in 0..self.outline.inits.len() {
            let members = with_role(&self.schema, Role::Group(group));
            if members.iter().any(|&state| is_written[state]) {
                self.prepare(members.into_iter().filter(|&state| !is_written[state]))?;
            }
        }
        states.iter().try_for_each(|&state| self.states.buffer(state).map(drop))
    }

    /// Writes the `remaining` ones of these states, and then counts them all as new.
    fn commit(&mut self, states: &[usize], remaining: &[(usize, impl AsRef<[u8]>)]) -> Result<()> {
        if self.sources_of_derived().iter().any(|source| states.contains(source)) {
            self.states.set_valid(self.derived(), false);
        }
        for (state, bytes) in remaining {
            let own = self.salted(*state, bytes.as_ref());
            self.states.buffer(*state)?.write(&own)?;
        }
        states.iter().for_each(|state| _ = self.blanks.remove(state));
        self.states.set_valid(states.iter().copied(), true);
        Ok(())
    }

    /// A machine that shares this one's weights, and what is derived from them alone.
    pub fn fork(&mut self) -> Result<Machine> {
        let mut shared = with_role(&self.schema, WEIGHTS);
        if self
            .sources_of_derived()
            .iter()
            .all(|&source| self.schema.states[source].role == WEIGHTS)
        {
            shared.extend(self.derived());
        }
        self.prepare(shared.iter().copied())?;
        self.sync()?;
        let options = Options { ranks: None, ..self.options.clone() };
        let mut fork = Machine::new(self.program, &self.device, self.first_seed, options)?;
        shared.into_iter().for_each(|state| self.states.share(state, &mut fork.states));
        let is_weight = |state: usize| self.schema.states[state].role == WEIGHTS;
        fork.blanks.retain(|state| !is_weight(*state) || self.blanks.contains(state));
        Ok(fork)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Shared weights belong to another queue, which knows nothing of the work in this one.
        let _ = self.memory.queue.synchronize();
        // A result that outlives the model keeps its `Memory`, and the device may outlive them all.
        self.memory.stop_recycling();
        self.device.backend().into_iter().for_each(|backend| backend.memory().release_spare());
    }
}
