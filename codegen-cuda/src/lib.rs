//! Generates CUDA C and a launch plan for a module.
//!
//! The skeletons are the `.cuh` files under `kernels`. Each kernel description becomes a
//! [piece](piece::Piece): a C++ struct that holds its arguments, its scalar code and the constants
//! that specialise a skeleton. The scalar code is lowered to the loop form for a
//! [thread](thread::Thread), and [printed](print). [`launch`] then joins each wave's pieces into
//! launches.

mod attention;
mod batched_matvec;
mod chunked;
mod epilogue;
mod gpu;
mod hopper;
mod launch;
mod map;
mod matmul;
mod matvec;
mod names;
mod operand;
mod persistent;
mod piece;
mod print;
mod quantised_product;
mod reduce;
mod row;
mod rowwise;
mod scan;
mod scatter;
mod short_product;
mod sliding;
mod sort;
mod sparse;
mod stores;
mod table;
mod target;
mod thread;
mod tier;
mod tile;
mod tile_time;
mod tiling;
mod timing;
mod tuning;
mod turns;
mod units;
mod unpack;
mod user;
mod vectors;
mod window;

use std::collections::BTreeMap;

use tensorweld_ir::graph::Code;
use tensorweld_ir::kernel::{Kernel, Skeleton};
use tensorweld_ir::plan::{Launch, Plan};
use tensorweld_ir::rewrite::choose;
use tensorweld_ir::schedule::schedule;
use tensorweld_ir::{Expr, Module};

pub use gpu::Gpu;
use piece::Piece;
use quantised_product::Reading;
pub use table::{Choice, Key, Table};
pub use tier::Tier;
pub use tile::{HopperTile, Tile};
pub use tuning::Tuning;

/// A plan and the source of the functions that it launches.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub plan: Plan<Launch>,
    /// Translation units, which include nothing.
    pub units: Vec<String>,
    /// How each function that is one product was tiled.
    pub choices: BTreeMap<String, Choice>,
    /// How every product was, whether or not it shares a launch.
    pub products: Vec<Choice>,
}

pub fn compile(module: &Module, tier: Tier) -> Compiled {
    compile_tuned(module, tier, &Tuning::default())
}

/// [`compile`] with some choices made by the caller, for a sweep that measures them.
pub fn compile_tuned(module: &Module, tier: Tier, tuning: &Tuning) -> Compiled {
    let gpu = Gpu::new(tier, tuning);
    let schedule = schedule(&choose(module, &gpu, &tuning.rules()), &gpu);
    let repeated = schedule.repeated_kernels();
    let of_kernel =
        |(number, kernel)| pieces(kernel, Gpu { repeats: repeated.contains(&number), ..gpu });
    let pieces: Vec<Vec<Piece>> = schedule.kernels.iter().enumerate().map(of_kernel).collect();
    let mut linker = launch::Linker::new(&pieces, gpu);
    let plan = schedule.plan.map_steps(|waves| linker.launches(&waves));
    let choices = linker.units.choices();
    let products = pieces.iter().flatten().filter_map(|piece| piece.choice).collect();
    Compiled { plan, choices, products, units: linker.units.into_sources() }
}

/// The pieces that run, one after another, to do a kernel's work.
fn pieces(kernel: &Kernel, gpu: Gpu) -> Vec<Piece> {
    match &kernel.skeleton {
        Skeleton::Map => vec![map::piece(kernel)],
        Skeleton::Matvec { vectors: Expr::ONE } => vec![matvec::piece(kernel, gpu)],
        Skeleton::Matvec { vectors } => vec![batched_matvec::piece(kernel, *vectors, gpu)],
        Skeleton::Scan(scan) => scan::pieces(kernel, scan, gpu),
        Skeleton::Window(window) => vec![window::piece(kernel, window)],
        Skeleton::Foreign(own, arguments) => vec![match &own.code {
            Code::User { source, threads } => user::piece(kernel, own, arguments, source, *threads),
            Code::Chunked(pass) => chunked::piece(kernel, pass, &own.sizes, arguments, gpu),
        }],
        Skeleton::AllReduce => vec![map::placeholder(kernel)],
        Skeleton::Row { across } => vec![row::piece(kernel, *across, gpu)],
        Skeleton::Matmul(product) if let Some(reading) = Reading::of(kernel, product, gpu) => {
            vec![quantised_product::piece(kernel, product, reading, gpu)]
        }
        Skeleton::Matmul(product) if let Some(tile) = short_product::tile(kernel, product, gpu) => {
            vec![short_product::piece(kernel, product, tile)]
        }
        Skeleton::Matmul(product) => vec![matmul::piece(kernel, product, gpu)],
        Skeleton::Scatter(scatter) => scatter::pieces(kernel, scatter, gpu),
        Skeleton::Sparse(call) => sparse::pieces(kernel, call),
        Skeleton::Attention(attention) => attention::pieces(kernel, attention, None, gpu),
        Skeleton::AttentionBackward(attention, gradients) => {
            attention::pieces(kernel, attention, Some(gradients), gpu)
        }
    }
}
