//! WebGPU's scheduling rules, and WGSL for each kernel description.
//!
//! A kernel becomes one or more [drafts](draft). Each has functions that were lowered to the loop form and
//! [printed](print), and is [linked](library) with the hand-written ones in `wgsl/` that it names. All of it
//! keeps within WebGPU's default limits.

mod attention;
mod crowding;
mod draft;
mod library;
mod map;
mod matmul;
mod memory;
mod points;
mod print;
mod row;
mod runs;
mod scan;
mod scatter;
mod sparse;
mod target;
mod window;

use std::collections::HashMap;

use tensorweld_ir::kernel::{Kernel, Skeleton};
use tensorweld_ir::plan::{Call, Cost, Dispatch, Exchange, Location, Plan, Shader};
use tensorweld_ir::rewrite::{Rules, choose};
use tensorweld_ir::schedule::{Schedule, schedule};
use tensorweld_ir::{Expr, Module};

use crowding::Step;
use draft::{Argument, Draft, Piece};
pub use library::validate;
pub use target::WebGpu;

/// A module's code for WebGPU.
pub struct Compiled {
    pub plan: Plan<Dispatch>,
    pub shaders: Vec<Shader>,
}

pub fn compile(module: &Module) -> Compiled {
    let Schedule { mut kernels, plan } = schedule(&choose(module, &WebGpu, &Rules::ALL), &WebGpu);
    let plan = crowding::relieve(plan, &module.schema, &mut kernels);
    let (mut shaders, mut numbers, mut written) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut translate = |step: Step| {
        let (kernel, key) = (&kernels[step.call.kernel], (step.call.kernel, slots(&step.call)));
        let pieces = written.entry(key).or_insert_with_key(|(_, slots)| {
            let finish = |draft: Draft| {
                let (shader, piece) = draft.finish(slots);
                let number = *numbers.entry(shader).or_insert_with_key(|shader: &Shader| {
                    shaders.push(shader.clone());
                    shaders.len() - 1
                });
                (number, piece)
            };
            Vec::from_iter(drafts(kernel).into_iter().map(finish))
        });
        dispatches(kernel, &step, pieces)
    };
    let plan =
        plan.map_steps(|steps| steps.into_iter().flatten().flat_map(&mut translate).collect());
    Compiled { plan, shaders }
}

/// The allocation that each of a call's bindings lies in.
fn slots(call: &Call) -> Vec<memory::Slot> {
    let mut locations = Vec::new();
    let slot = |&location: &Location| {
        let whole = allocation(location);
        let number = locations.iter().position(|&own| own == whole).unwrap_or_else(|| {
            locations.push(whole);
            locations.len() - 1
        });
        memory::Slot { number, is_arena: matches!(whole, Location::Arena(_)) }
    };
    call.buffers.iter().map(slot).collect()
}

fn allocation(location: Location) -> Location {
    if let Location::Arena(_) = location { Location::Arena(Expr::ZERO) } else { location }
}

fn drafts(kernel: &Kernel) -> Vec<Draft<'_>> {
    match &kernel.skeleton {
        Skeleton::Map => vec![map::draft(kernel)],
        Skeleton::Row { across } => vec![row::rows(kernel, *across)],
        Skeleton::Matvec { vectors } => vec![row::matvec(kernel, *vectors)],
        Skeleton::Matmul(own) => vec![matmul::draft(kernel, own)],
        Skeleton::Scatter(own) => vec![scatter::draft(kernel, own)],
        Skeleton::Sparse(own) => vec![sparse::draft(kernel, own)],
        Skeleton::Scan(own) => scan::drafts(kernel, own),
        Skeleton::Window(own) => vec![window::draft(kernel, own)],
        Skeleton::Attention(own) => vec![attention::forward(kernel, own)],
        Skeleton::AttentionBackward(own, gradients) => attention::backward(kernel, own, gradients),
        Skeleton::AllReduce => vec![map::nothing(kernel)],
        Skeleton::Foreign(..) => unreachable!("it is not offered"),
    }
}

fn dispatches(kernel: &Kernel, step: &Step, pieces: &[(usize, Piece)]) -> Vec<Dispatch> {
    let Step { call, adapters, quads, arena_bytes } = step;
    let sized = |e: Expr| quads.map_or(e, |quads| e.substitute_sizes(&|_, _| quads));
    let mut cost = Cost::NONE;
    cost.join(&call.cost, pieces.iter().map(|(_, piece)| piece.passes).sum());
    let dispatch = |shader: usize, piece: &Piece, pass: i64| {
        let argument = |argument: &Argument| match *argument {
            Argument::Size(size) => sized(size),
            Argument::Immediate(number, half) => {
                i64::from((call.immediates[number] >> (32 * half)) as i32).into()
            }
            Argument::Start(binding) => match call.buffers[binding] {
                Location::Arena(bytes) => bytes,
                _ => Expr::ZERO,
            },
            Argument::Pass => pass.into(),
        };
        let buffers = match call.exchange {
            Exchange::Average(_) => call.buffers.clone(),
            _ => piece.bound.iter().map(|&binding| allocation(call.buffers[binding])).collect(),
        };
        Dispatch {
            shader,
            name: kernel.name.clone(),
            adapters: adapters.clone(),
            arena_bytes: *arena_bytes,
            groups: sized(piece.groups),
            buffers,
            arguments: piece.arguments.iter().map(argument).collect(),
            wide: piece.wide.iter().copied().map(sized).collect(),
            exchange: call.exchange,
            cost: cost.clone(),
        }
    };
    let passes = |(shader, piece): &(usize, Piece)| {
        Vec::from_iter((0..piece.passes).map(|pass| dispatch(*shader, piece, pass)))
    };
    pieces.iter().flat_map(passes).collect()
}
