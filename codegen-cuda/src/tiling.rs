//! Chooses a product's tile and its split-K: from the table if it is there, or else by the model.

use tensorweld_ir::kernel::{Matmul, Product};
use tensorweld_ir::target::Candidate;
use tensorweld_ir::{DType, Expr};

use crate::gpu::Gpu;
use crate::operand::{Operand, are_arranged, has_busy_producer};
use crate::table::Key;
use crate::tile::{self, CLOCK, Epilogue, HopperTile, LAUNCH, MEMORY_RATE, Problem, Tile};

pub fn problem(matmul: &Matmul, gpu: Gpu) -> Problem {
    Problem {
        unpacks: matmul.unpacked.is_some(),
        are_arranged: are_arranged(matmul),
        ..Problem::of(&matmul.whole(), &gpu.device)
    }
}

pub fn key(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Key {
    let Problem { batch, m, n, k, .. } = problem(matmul, gpu);
    let k_major = Operand::pair(matmul).map(|side| side.is_k_major);
    Key { sizes: [batch, m, n, k], k_major, epilogue: epilogue.class() }
}

/// The sm_90a tiles that may do this product.
pub fn hopper_tiles(product: &Product, gpu: Gpu) -> Vec<HopperTile> {
    /// In a shorter sum, plain f32 arithmetic loses less than splitting the operands does.
    const SHORTEST_SPLIT_SUM: i64 = 128;
    let is_exact = product.dtype == DType::F32 && !product.tf32;
    match gpu.tuning.tile {
        _ if !gpu.is_hopper() || (is_exact && product.k.at_bounds() < SHORTEST_SPLIT_SUM) => {
            Vec::new()
        }
        Some(tile) => vec![tile],
        None if is_exact => HopperTile::for_exact_f32(),
        None => HopperTile::all(),
    }
}

pub fn choose(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Tile {
    let (product, problem) = (&matmul.whole(), &problem(matmul, gpu));
    let is_mappable =
        Operand::pair(matmul).iter().all(|side| side.batch_stride(product.batch).is_some());
    let mut hopper = if is_mappable { hopper_tiles(product, gpu) } else { Vec::new() };
    hopper.retain(|tile| !has_busy_producer(matmul) || tile.is_sociable());
    // The producer has no registers to gather more lines of floats while it arranges them.
    let gathers_floats = product.dtype == DType::F32 && matmul.gathered.is_some();
    hopper.retain(|tile| !gathers_floats || tile.m <= 128);
    hopper.retain(|_| product.dtype != DType::F32 || (matmul.paired.is_none() && !problem.unpacks));
    hopper.retain(|tile| !problem.unpacks || tile.n <= 128);
    hopper.retain(|tile| !epilogue.looks_up || tile.is_roomy());
    // Each of a pair takes whole chunks of the epilogue, and whole slabs if its k is not contiguous.
    let unit = if Operand::pair(matmul)[1].is_k_major { 32 } else { 64 };
    hopper.retain(|tile| matmul.paired.is_none() || tile.n % (2 * unit) == 0);
    let key = key(matmul, epilogue, gpu);
    match gpu
        .measured(|known| known.key == key && known.splits == product.splits)
        .filter(|_| product.dtype != DType::F32)
    {
        Some(known) if !problem.unpacks && hopper.len() > 1 && hopper.contains(&known.tile) => {
            Tile::Hopper(known.tile)
        }
        _ if !matmul.addends.is_empty() => Tile::Hopper(tile::fastest(problem, epilogue, &hopper)),
        _ => tile::choose(problem, product.splits, epilogue, &hopper).1,
    }
}

pub fn prefers_hopper(product: &Product, gpu: Gpu) -> bool {
    let (_, tile) = tile::choose(
        &Problem::of(product, &gpu.device),
        1,
        Epilogue::PLAIN,
        &hopper_tiles(product, gpu),
    );
    matches!(tile, Tile::Hopper(_))
}

/// How many partial sums the product's epilogue leaves for each column.
pub fn partials(matmul: &Matmul, gpu: Gpu) -> Expr {
    match choose(matmul, Epilogue::WITH_SUMS, gpu) {
        Tile::Portable(tile) => matmul.product.m.div_ceil(tile.m),
        Tile::Hopper(tile) => matmul.product.m.div_ceil(tile.m) * (4 * tile.team_groups),
    }
}

/// The ways to split k. Partial products cost a trip through memory and a launch.
pub fn splits(product: &Product, gpu: Gpu) -> Vec<Candidate> {
    let (problem, mut hopper) = (Problem::of(product, &gpu.device), hopper_tiles(product, gpu));
    hopper.retain(|tile| product.dtype != DType::F32 || tile.is_sociable());
    let candidate = |splits: i64| {
        let (epilogue, joining) = match splits {
            1 => (Epilogue::PLAIN, 0.0),
            _ => (
                Epilogue::PARTIAL,
                LAUNCH + (4 * splits * problem.batch * problem.m * problem.n) as f64 / MEMORY_RATE,
            ),
        };
        Candidate {
            parts: splits.into(),
            time: (tile::choose(&problem, splits, epilogue, &hopper).0 + joining) / CLOCK,
        }
    };
    let sizes = [problem.batch, problem.m, problem.n, problem.k];
    let measured = gpu
        .measured(|known| known.key.sizes == sizes)
        .filter(|_| hopper.len() > 1 && product.dtype != DType::F32);
    if let Some(splits) = gpu.tuning.splits.or(measured.map(|known| known.splits)) {
        return vec![candidate(splits)];
    }
    let mut all =
        Vec::from_iter((1..=(problem.k / 256).clamp(1, problem.processors / 3)).map(candidate));
    all.sort_by(|a, b| a.time.total_cmp(&b.time));
    // A sweep tries the runners-up too.
    let close = all[1..].iter().take_while(|own| own.time <= 1.25 * all[0].time).count();
    all.split_off((gpu.tuning.constant("split_rank", 0) as usize).min(close))
}
