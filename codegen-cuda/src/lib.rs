//! Generates CUDA C and a launch plan for a module.
//!
//! The skeletons are the `.cuh` files under `kernels`. Each kernel description becomes a
//! [piece](piece::Piece): a C++ struct that holds its arguments, its scalar code and the constants
//! that specialise a skeleton. [`launch`] then joins each wave's pieces into launches.

mod attention;
mod batched_matvec;
mod body;
mod bytes;
mod epilogue;
mod hopper;
mod launch;
mod map;
mod matmul;
mod matvec;
mod persistent;
mod piece;
mod row;
mod scalar;
mod scatter;
mod table;
mod target;
mod tiles;
mod tuning;
mod units;
mod unpack;
mod user;
mod window;

use std::collections::BTreeMap;

use tensorweld_ir::Module;
use tensorweld_ir::kernel::{Kernel, Skeleton};
use tensorweld_ir::plan::{Launch, Plan};
use tensorweld_ir::schedule::schedule;

use piece::Piece;
pub use table::{Choice, Key};
use target::Gpu;
pub use tiles::HopperTile;
pub use tuning::Tuning;

/// A family of GPUs that run the same source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Tier {
    /// `mma.sync` and `cp.async`: sm_80 and later.
    #[default]
    Portable,
    /// `wgmma`, the tensor memory accelerator and dependent launch.
    Sm90a,
}

/// A plan and the source of the functions that it launches.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub plan: Plan<Launch>,
    /// Translation units, which include nothing.
    pub units: Vec<String>,
    /// How each function that is one sm_90a product was tiled.
    pub choices: BTreeMap<String, Choice>,
    /// How every sm_90a product was, whether or not it shares a launch.
    pub products: Vec<Choice>,
}

pub fn compile(module: &Module, tier: Tier) -> Compiled {
    compile_tuned(module, tier, &Tuning::default())
}

/// [`compile`] with some choices made by the caller, for a sweep that measures them.
pub fn compile_tuned(module: &Module, tier: Tier, tuning: &Tuning) -> Compiled {
    let gpu = Gpu { tier, tuning };
    let schedule = schedule(module, &gpu);
    let pieces: Vec<Vec<Piece>> = schedule.kernels.iter().map(|k| pieces(k, gpu)).collect();
    let mut linker = launch::Linker::new(&pieces, gpu);
    let plan = schedule.plan.map_steps(|waves| linker.launches(&waves));
    let choices = linker.units.choices();
    let products = pieces.iter().flatten().filter_map(|piece| piece.choice).collect();
    user::with_kernels(Compiled { plan, choices, products, units: linker.units.into_sources() })
}

/// The pieces that run, one after another, to do a kernel's work.
fn pieces(kernel: &Kernel, gpu: Gpu) -> Vec<Piece> {
    match &kernel.skeleton {
        Skeleton::Map => vec![map::piece(kernel)],
        Skeleton::Row { across: false }
            if let Some(piece) =
                batched_matvec::piece(kernel, gpu).or_else(|| matvec::piece(kernel, gpu)) =>
        {
            vec![piece]
        }
        Skeleton::Row { across } => vec![row::piece(kernel, *across, gpu)],
        Skeleton::Matmul(product) => vec![matmul::piece(kernel, product, gpu)],
        Skeleton::Scatter(scatter) => vec![scatter::piece(kernel, scatter)],
        Skeleton::Attention(attention) => attention::pieces(kernel, attention, None, gpu),
        Skeleton::AttentionBackward(attention, gradients) => {
            attention::pieces(kernel, attention, Some(gradients), gpu)
        }
    }
}
