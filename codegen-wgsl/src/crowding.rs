//! A second way to make each call that has more buffers than every adapter can bind. Its smallest inputs,
//! results and states are copied into the arena, and back afterwards.

use std::collections::HashSet;
use std::ops::Range;

use tensorweld_ir::kernel::{Access, Kernel};
use tensorweld_ir::plan::{
    ALIGNMENT, Call, Cost, Exchange, Location, Plan, Routine, SURE_BUFFERS, Wave,
};
use tensorweld_ir::{DType, Expr, Schema, TensorSpec};

/// A call, for the adapters that can bind so many storage buffers.
pub struct Step {
    pub call: Call,
    pub adapters: Range<u32>,
    /// For a copy, the value of its kernel's one size.
    pub quads: Option<Expr>,
    /// For the call between the copies, where they end.
    pub arena_bytes: Expr,
}

/// Adds the kernel that copies. Each of the plan's calls becomes a list of steps.
pub fn relieve(plan: Plan<Wave>, schema: &Schema, kernels: &mut Vec<Kernel>) -> Plan<Vec<Step>> {
    let words = Expr::size("quads", 1 << 27) * 4;
    kernels.push(Kernel::copy(words, DType::I32, Access::Write));
    let alone =
        |call| vec![Step { call, adapters: 0..u32::MAX, quads: None, arena_bytes: Expr::ZERO }];
    let mut plan = plan.map_steps(|waves| waves.into_iter().flatten().map(alone).collect());
    let Plan { derived, tables, inits, refresh, entries, joint, classes, .. } = &mut plan;
    let numbers = (0..schema.entries.len()).chain(joint.iter().copied());
    let of_entries =
        numbers.zip(entries).chain(classes.iter_mut().map(|own| (own.entry, &mut own.routine)));
    // The others have no inputs or results.
    for (entry, routine) in of_entries.chain(inits.iter_mut().chain([refresh]).map(|own| (0, own)))
    {
        let bytes = |location: Location| match location {
            Location::Input(number) => schema.entries[entry].inputs[number].bytes(),
            Location::Output(number) => {
                let own = &schema.entries[entry];
                own.outputs
                    .iter()
                    .chain(&own.taps)
                    .nth(number)
                    .map_or(Expr::ZERO, TensorSpec::bytes)
            }
            Location::State(number) => match schema.states.get(number) {
                Some(state) => state.tensor.bytes(),
                None => derived[number - schema.states.len()].bytes(),
            },
            Location::Table(number) => (8 * tables[number].len() as i64).into(),
            Location::Arena(_) => unreachable!("it is always bound"),
        };
        relieve_routine(routine, kernels, &bytes);
    }
    plan
}

fn relieve_routine(
    routine: &mut Routine<Vec<Step>>,
    kernels: &[Kernel],
    bytes: &dyn Fn(Location) -> Expr,
) {
    let start = routine.arena_bytes.div_ceil(ALIGNMENT) * ALIGNMENT;
    for steps in &mut routine.steps {
        let mut call = steps[0].call.clone();
        let kernel = &kernels[call.kernel];
        let (mut seen, is_apart) =
            (HashSet::new(), |at: &Location| !matches!(at, Location::Arena(_)));
        let mut apart = Vec::from_iter(call.buffers.iter().copied().filter(is_apart));
        apart.retain(|at| seen.insert(*at));
        // A check binds the fault word too.
        let (fault, arena) =
            (u32::from(kernel.is_check()), u32::from(!call.buffers.iter().all(is_apart)));
        let needed = apart.len() as u32 + arena + fault;
        if needed <= SURE_BUFFERS {
            continue;
        }
        steps[0].adapters = needed..u32::MAX;
        apart.sort_by_key(|&at| bytes(at).at_bounds());
        apart.truncate(apart.len() - (SURE_BUFFERS - 1 - fault) as usize);

        let (mut end, mut afterwards) = (start, Vec::new());
        for home in apart {
            let room = Location::Arena(end);
            let copy = |buffers: [Location; 2]| {
                let (kernel, immediates) = (kernels.len() - 1, Vec::new());
                let call = Call {
                    kernel,
                    buffers: buffers.into(),
                    immediates,
                    exchange: Exchange::None,
                    cost: Cost::NONE,
                };
                Step {
                    call,
                    adapters: 0..needed,
                    quads: Some(bytes(home).div_ceil(16)),
                    arena_bytes: Expr::ZERO,
                }
            };
            // The call may write only part of it, or after a fault nothing.
            steps.push(copy([home, room]));
            let mut uses = call.buffers.iter().zip(&kernel.bindings);
            if uses.any(|(&at, binding)| at == home && binding.access != Access::Read) {
                afterwards.push(copy([room, home]));
            }
            call.locations_mut().filter(|at| **at == home).for_each(|at| *at = room);
            end = end + bytes(home).div_ceil(ALIGNMENT) * ALIGNMENT;
        }
        steps.push(Step { call, adapters: 0..needed, quads: None, arena_bytes: end });
        steps.extend(afterwards);
    }
}
