//! Runs a schedule as `tensorweld_ir::kernel` defines it, with no code generator in between.

mod kernel;
mod memory;
mod skeleton;
mod sparse;

use kernel::Launch;
use memory::{Memory, Pointer};
use tensorweld_ir::graph::Module;
use tensorweld_ir::interpret::Elements;
use tensorweld_ir::kernel::Access;
use tensorweld_ir::plan::{Location, Routine, Wave};
use tensorweld_ir::schedule::Schedule;
use tensorweld_ir::{Expr, Literal, Role, Var};

use crate::{Sizes, Subject};

const ARENA: Location = Location::Arena(Expr::ZERO);

pub struct Executor<'a> {
    module: &'a Module,
    schedule: &'a Schedule,
    memory: Memory,
}

impl<'a> Executor<'a> {
    /// The model as `#[init]` leaves it, with the seed zero.
    pub fn new(module: &'a Module, schedule: &'a Schedule) -> Self {
        let (mut memory, sizes) = (Memory::default(), Sizes::default());
        let specs = module.schema.states.iter().map(|state| &state.tensor);
        for (number, spec) in specs.chain(&schedule.plan.derived).enumerate() {
            memory.allocate(Location::State(number), sizes.count(spec) * spec.dtype.size());
        }
        for (number, state) in module.schema.states.iter().enumerate() {
            if !matches!(state.role, Role::Group(_)) {
                memory.upload(Location::State(number), state.tensor.dtype, &[Literal::Int(0)]);
            }
        }
        let mut executor = Executor { module, schedule, memory };
        for routine in schedule.plan.inits.iter().chain([&schedule.plan.refresh]) {
            assert!(executor.run(routine, &sizes), "`#[init]` has a bad index");
        }
        executor
    }

    /// Whether every index was in range.
    fn run(&mut self, routine: &Routine<Wave>, sizes: &Sizes) -> bool {
        self.memory.allocate(ARENA, sizes.eval(routine.arena_bytes) as usize);
        let mut is_faulty = false;
        for (place, turn) in routine.unrolled(|count| sizes.eval(count)) {
            let wave = &routine.steps[place];
            self.memory.wave += 1;
            for (number, call) in wave.iter().enumerate() {
                let kernel = &self.schedule.kernels[call.kernel];
                let mut pointers = Vec::new();
                for (&location, binding) in call.buffers.iter().zip(&kernel.bindings) {
                    if let Location::State(state) = location {
                        let is_read =
                            binding.access == Access::Read && routine.reads.contains(&state);
                        assert!(
                            is_read || routine.writes.contains(&state),
                            "state {state} is not declared"
                        );
                    }
                    let (buffer, start) = match location {
                        Location::Arena(offset) => {
                            (ARENA, sizes.eval(offset.with(Var::Turn, turn.into())))
                        }
                        Location::Table(table) => {
                            self.memory.upload_table(
                                table,
                                binding.dtype,
                                &self.schedule.plan.tables[table],
                            );
                            (location, 0)
                        }
                        _ => (location, 0),
                    };
                    pointers.push(Pointer { buffer, start, dtype: binding.dtype });
                }
                let (memory, immediates) = (&mut self.memory, &call.immediates);
                let launch =
                    Launch { kernel, number, pointers, immediates, sizes, memory, is_faulty };
                is_faulty |= !launch.run();
            }
        }
        !is_faulty
    }
}

impl Subject for Executor<'_> {
    fn call(&mut self, entry: usize, sizes: &Sizes, inputs: &[Elements]) -> Option<Vec<Elements>> {
        let signature = &self.module.schema.entries[entry];
        for (number, (spec, elements)) in signature.inputs.iter().zip(inputs).enumerate() {
            self.memory.upload(Location::Input(number), spec.dtype, elements);
        }
        let outputs = || signature.outputs.iter().enumerate();
        for (number, spec) in outputs() {
            self.memory.allocate(Location::Output(number), sizes.count(spec) * spec.dtype.size());
        }
        let plan = &self.schedule.plan;
        self.run(plan.routine(entry, plan.class_of(entry, &|name| sizes.get(name))), sizes).then(
            || {
                outputs()
                    .map(|(at, spec)| self.memory.download(Location::Output(at), spec.dtype))
                    .collect()
            },
        )
    }

    fn state(&mut self, state: usize) -> Elements {
        self.memory.download(Location::State(state), self.module.schema.states[state].tensor.dtype)
    }
}
