//! The CPU backend: it calls the kernels that were generated as Rust.

mod host;
mod isa;
mod limits;
mod pool;
pub mod support;

use std::num::NonZero;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;
use std::{env, ptr, slice, thread};

use tensorweld_ir::plan::{self, Exchange, Plan, Wave};

use self::host::Host;
pub(crate) use self::isa::Isa;
use self::pool::Pool;
use self::support::{Call, Kernel, Turn};
use crate::backend::{Address, Backend, Executor, Frame, Loaded, Options, RoutineId};
use crate::embed::{Program, parse};
use crate::memory::Memory;
use crate::report::{Limits, Summary};
use crate::{DeviceInfo, Error, Inventory, Ranks, Result};

const THREADS_SETTING: &str = "TENSORWELD_THREADS";

/// Bare WebAssembly has none, and panics when asked for the time.
const HAS_CLOCK: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

pub(crate) struct Cpu {
    name: String,
    /// A bad setting is reported when a model is made, since `Device::cpu` cannot fail.
    pool: Result<Arc<Pool>>,
    isa: Result<Isa>,
    memory: Arc<Memory>,
    limits: OnceLock<Limits>,
}

struct CpuExecutor {
    plan: Plan<plan::Call>,
    kernels: &'static [Kernel],
    pool: Arc<Pool>,
    isa: Isa,
    ranks: Option<Ranks>,
    buffers: Vec<Address>,
    /// The last routine with loops, and what each of its steps keeps from turn to turn.
    rooms: (Option<RoutineId>, Vec<Mutex<Vec<f32>>>),
}

impl Cpu {
    pub fn new(threads: Result<usize>, isa_cap: &str) -> Cpu {
        let pool = threads.map(|threads| Arc::new(Pool::new(threads)));
        let name = match pool.as_ref().map(|pool| pool.threads()) {
            Ok(1) => "CPU (1 thread)".to_owned(),
            Ok(threads) => format!("CPU ({threads} threads)"),
            Err(_) => "CPU".to_owned(),
        };
        Cpu {
            name,
            pool,
            isa: Isa::best(isa_cap),
            memory: Memory::new(Arc::new(Host)),
            limits: OnceLock::new(),
        }
    }

    pub fn from_environment() -> Cpu {
        let setting = |name| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        let threads = match setting(THREADS_SETTING).trim() {
            "" => Ok(thread::available_parallelism().map_or(1, NonZero::get)),
            text => {
                text.parse().ok().filter(|threads| (1..=4096).contains(threads)).ok_or_else(|| {
                    Error::device(format!(
                        "{THREADS_SETTING} is `{text}`, not a number from 1 to 4096"
                    ))
                })
            }
        };
        Cpu::new(threads, setting(isa::SETTING).trim())
    }

    pub fn survey(self, inventory: &mut Inventory) {
        let architecture =
            self.isa.as_ref().map(|isa| format!("{isa:?}").to_lowercase()).unwrap_or_default();
        inventory.devices.push(DeviceInfo {
            id: "cpu".to_owned(),
            name: self.name,
            architecture,
            memory: None,
        });
        let errors = self.pool.err().into_iter().chain(self.isa.err());
        inventory.problems.extend(errors.map(|error| error.to_string()));
    }
}

impl Backend for Cpu {
    fn id(&self) -> &str {
        "cpu"
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    fn limits(&self) -> Option<Limits> {
        let (pool, isa) = (self.pool.as_ref().ok()?, *self.isa.as_ref().ok()?);
        HAS_CLOCK.then(|| *self.limits.get_or_init(|| limits::measure(pool, isa)))
    }

    fn load(&self, program: &'static Program, options: &Options) -> Result<Loaded> {
        static NOTICE: std::sync::Once = std::sync::Once::new();
        if program.cpu.is_slow {
            NOTICE.call_once(|| {
                eprintln!(
                    "note: this model's CPU code is not optimised, and runs many times slower for \
                     it. Build with `--release`, or add to Cargo.toml:\n\
                     \n    [profile.dev]\n    opt-level = 3\n"
                );
            });
        }
        let plan = parse::<Plan<Wave>>(program.cpu.plan)?
            .settled(options.ranks.is_some())
            .map_steps(|waves| waves.into_iter().flatten().collect());
        let summary = |call: plan::Call| summary(&program.cpu.kernels[call.kernel], &call);
        let outline =
            Arc::new(plan.clone().map_steps(|calls| calls.into_iter().map(summary).collect()));
        let (kernels, pool, isa) = (program.cpu.kernels, self.pool.clone()?, self.isa.clone()?);
        let executor = Box::new(CpuExecutor {
            plan,
            kernels,
            pool,
            isa,
            ranks: options.ranks.clone(),
            buffers: Vec::new(),
            rooms: Default::default(),
        });
        Ok(Loaded { executor, memory: Memory::new(Arc::new(Host)), outline })
    }
}

impl CpuExecutor {
    /// Makes each of the routine's calls, or just the one at `only`, and then tells `finished` of it.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    unsafe fn execute(
        &mut self,
        routine: RoutineId,
        only: Option<usize>,
        frame: &Frame,
        mut finished: impl FnMut(&Kernel, &plan::Call, &Frame),
    ) -> Result<()> {
        // SAFETY: the fault word is an aligned u64 that outlives the run, and the host reads it
        // only between runs.
        let fault = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(frame.fault)) };
        let (id, routine) = (Some(routine), routine.of(&self.plan));
        let mut counts = Vec::new();
        if only.is_none() && !routine.repeats.is_empty() {
            counts.extend((0..routine.steps.len()).map(|at| frame.sizes.eval(routine.turns(at))));
            if self.rooms.0 != id {
                self.rooms = (id, counts.iter().map(|_| Mutex::default()).collect());
            }
        }
        let all = only.is_none().then(|| routine.unrolled(|count| frame.sizes.eval(count)));
        for (place, turn) in all.into_iter().flatten().chain(only.map(|at| (at, frame.turn))) {
            let (step, frame) = (&routine.steps[place], Frame { turn, ..*frame });
            let kernel = &self.kernels[step.kernel];
            if let (Exchange::Average(count), Some(ranks)) = (step.exchange, &self.ranks) {
                let first = ptr::with_exposed_provenance_mut(frame.address(step.buffers[0]));
                // SAFETY: the plan has put that many floats there, in the arena.
                ranks.average(unsafe {
                    slice::from_raw_parts_mut(first, frame.sizes.count(count))
                })?;
                finished(kernel, step, &frame);
                continue;
            }
            self.buffers.clear();
            self.buffers.extend(step.buffers.iter().map(|&location| frame.address(location)));
            let mut call = Call::new(
                &self.buffers,
                &step.immediates,
                frame.sizes.values,
                fault,
                &self.pool,
                self.isa,
            );
            let count = counts.get(place).filter(|&&count| count > 1);
            call.turn =
                count.map(|&count| Turn { number: turn, count, room: &self.rooms.1[place] });
            // SAFETY: the buffers are those that the plan gives this kernel, at these sizes.
            unsafe { (kernel.run)(&call) };
            finished(kernel, step, &frame);
        }
        Ok(())
    }
}

fn summary(kernel: &Kernel, call: &plan::Call) -> Summary {
    Summary::new(kernel.name, &call.cost, call.buffers.iter().copied())
}

impl Executor for CpuExecutor {
    fn stage(
        &mut self,
        _: usize,
        inputs: &[Option<&[u8]>],
        addresses: &mut [Address],
    ) -> Result<()> {
        // Kernels need no more than their elements' alignment, and finish before the call returns.
        for (bytes, address) in inputs.iter().zip(addresses) {
            *address = bytes.map_or(*address, |bytes| bytes.as_ptr().expose_provenance());
        }
        Ok(())
    }

    unsafe fn run(&mut self, routine: RoutineId, frame: &Frame) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.execute(routine, None, frame, |_, _, _| {}) }
    }

    unsafe fn run_step(&mut self, routine: RoutineId, place: usize, frame: &Frame) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.execute(routine, Some(place), frame, |_, _, _| {}) }
    }

    unsafe fn profile(&mut self, routine: RoutineId, frame: &Frame) -> Result<Vec<(Summary, f64)>> {
        if !HAS_CLOCK {
            return Err(Error::device("profiling needs a clock, and this target has none"));
        }
        let (mut launches, mut start) = (Vec::new(), Instant::now());
        let record = |kernel: &Kernel, step: &plan::Call, frame: &Frame| {
            let microseconds = start.elapsed().as_secs_f64() * 1e6;
            // SAFETY: the kernel has just read this i64.
            let read = |address| Ok(unsafe { ptr::with_exposed_provenance::<i64>(address).read() });
            launches.push(
                summary(kernel, step)
                    .without_empty_slots(frame, read)
                    .map(|step| (step, microseconds)),
            );
            start = Instant::now();
        };
        // SAFETY: the contract is the same.
        unsafe { self.execute(routine, None, frame, record) }?;
        launches.into_iter().collect()
    }
}
