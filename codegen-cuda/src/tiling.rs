//! Chooses a product's tile and its split-K: from the table if it is there, or else by the model.

use tensorweld_ir::kernel::{Matmul, Product};
use tensorweld_ir::target::Candidate;
use tensorweld_ir::{DType, Expr};

use crate::gpu::Gpu;
use crate::operand::{Operand, are_arranged};
use crate::table::{Key, precision};
use crate::tile::{Epilogue, HopperTile, PORTABLE, Problem, Tile};
use crate::tile_time::{CLOCK, LAUNCH, MEMORY_RATE, ranked};

pub fn problem(matmul: &Matmul, gpu: Gpu) -> Problem {
    Problem {
        gathers: matmul.gathered.is_some(),
        accumulators: matmul.accumulators(),
        unpacks: matmul.unpacked.is_some(),
        are_arranged: are_arranged(matmul),
        ..Problem::of(&matmul.whole(), &gpu.device)
    }
}

pub fn key(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Key {
    let Problem { batch, m, n, k, .. } = problem(matmul, gpu);
    let (precision, k_major) =
        (precision(&matmul.product), Operand::pair(matmul).map(|side| side.is_k_major));
    Key { tier: gpu.tier, precision, sizes: [batch, m, n, k], k_major, epilogue: epilogue.class() }
}

/// Whether tensor cores may do the product. For exact f32 they split the operands, which in a short sum
/// loses more than plain arithmetic does.
pub fn suits_tensor_cores(product: &Product) -> bool {
    const SHORTEST_SPLIT_SUM: i64 = 128;
    !product.is_exact_f32() || product.k.at_bounds() >= SHORTEST_SPLIT_SUM
}

/// Into how many equal shares a tile's columns fall, for this many products.
pub fn shares(products: i64) -> i64 {
    (products as u64).next_power_of_two() as i64
}

/// What a piece's name says of its product.
pub fn suffix([m, n, k]: [i64; 3], splits: i64) -> String {
    format!("_{m}x{n}x{k}{}", if splits > 1 { format!("_in{splits}") } else { String::new() })
}

/// The sm_90a tiles that may do this product.
pub fn hopper_tiles(product: &Product, gpu: Gpu) -> Vec<HopperTile> {
    match gpu.tuning.tile {
        _ if !gpu.is_hopper() || !suits_tensor_cores(product) => Vec::new(),
        Some(tile) => vec![tile],
        None if product.is_exact_f32() => HopperTile::for_exact_f32(),
        None => HopperTile::all(),
    }
}

/// The portable tiles and these. A tile that is there to be measured stands alone.
fn with_portable(hopper: Vec<HopperTile>, gpu: Gpu) -> Vec<Tile> {
    let is_forced = gpu.tuning.tile.is_some() && !hopper.is_empty();
    let portable = PORTABLE.into_iter().filter(|_| !is_forced).map(Tile::Portable);
    portable.chain(hopper.into_iter().map(Tile::Hopper)).collect()
}

pub fn choose(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Tile {
    let mut tiles = candidates(matmul, epilogue, gpu);
    if epilogue.has_sums {
        // The number of partial sums is settled, and with it the kernel.
        match best(matmul, Epilogue::WITH_SUMS, &candidates(matmul, Epilogue::WITH_SUMS, gpu), gpu)
        {
            Tile::Hopper(_) => tiles.retain(|tile| matches!(tile, Tile::Hopper(_))),
            portable => return portable,
        }
    }
    best(matmul, epilogue, &tiles, gpu)
}

fn best(matmul: &Matmul, epilogue: Epilogue, tiles: &[Tile], gpu: Gpu) -> Tile {
    const ROOMY: HopperTile =
        HopperTile { m: 128, n: 128, teams: 1, team_groups: 2, cluster_m: 1, cluster_n: 1 };
    let (key, splits) = (key(matmul, epilogue, gpu), matmul.product.splits);
    let known = gpu.measured(|known| {
        known.key == key && known.splits == splits && tiles.contains(&known.tile)
    });
    let modelled = || {
        let all = ranked(&problem(matmul, gpu), splits, epilogue, tiles);
        all.get(gpu.tuning.constant("tile_rank", 0) as usize).or(all.first()).map(|own| own.1)
    };
    known.map(|known| known.tile).or_else(modelled).unwrap_or(Tile::Hopper(ROOMY))
}

fn candidates(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Vec<Tile> {
    let (product, problem) = (&matmul.whole(), &problem(matmul, gpu));
    let is_mappable = Operand::pair(matmul).iter().all(|side| side.batch_stride().is_some());
    let mut hopper = if is_mappable { hopper_tiles(product, gpu) } else { Vec::new() };
    hopper.retain(|tile| !problem.has_busy_producer() || tile.is_sociable());
    // The producer has no registers to gather more lines of floats while it arranges them.
    let gathers_floats = product.dtype == DType::F32 && matmul.gathered.is_some();
    hopper.retain(|tile| !gathers_floats || tile.m <= 128);
    hopper
        .retain(|_| product.dtype != DType::F32 || (matmul.paired.is_empty() && !problem.unpacks));
    hopper.retain(|tile| !problem.unpacks || tile.n <= 128);
    hopper.retain(|tile| !epilogue.looks_up || tile.is_roomy());
    // Each of a pair takes whole chunks of the epilogue, and whole slabs if its k is not contiguous.
    let unit = if Operand::pair(matmul)[1].is_k_major { 32 } else { 64 };
    hopper.retain(|tile| matmul.paired.is_empty() || tile.n % (2 * unit) == 0);
    let mut tiles = with_portable(hopper, gpu);
    if matmul.accumulators() > 2 {
        // Each product takes whole vectors of columns.
        tiles = PORTABLE.into_iter().filter(|tile| tile.n >= 32).map(Tile::Portable).collect();
    }
    // Only the sm_90a kernel sums products.
    tiles.retain(|tile| matmul.addends.is_empty() || matches!(tile, Tile::Hopper(_)));
    tiles
}

pub fn prefers_hopper(product: &Product, gpu: Gpu) -> bool {
    let tiles = with_portable(hopper_tiles(product, gpu), gpu);
    matches!(
        ranked(&Problem::of(product, &gpu.device), 1, Epilogue::PLAIN, &tiles)[0].1,
        Tile::Hopper(_)
    )
}

/// How many partial sums the product's epilogue leaves for each column.
pub fn partials(matmul: &Matmul, gpu: Gpu) -> Expr {
    match choose(matmul, Epilogue::WITH_SUMS, gpu) {
        Tile::Portable(tile) => matmul.product.m.div_ceil(tile.m),
        Tile::Hopper(_) => matmul.product.m.div_ceil(64),
    }
}

/// The ways to split k. Partial products cost a trip through memory and a launch.
pub fn splits(product: &Product, gpu: Gpu) -> Vec<Candidate> {
    let (problem, mut hopper) = (Problem::of(product, &gpu.device), hopper_tiles(product, gpu));
    hopper.retain(|tile| product.dtype != DType::F32 || tile.is_sociable());
    let tiles = with_portable(hopper, gpu);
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
            time: (ranked(&problem, splits, epilogue, &tiles)[0].0 + joining) / CLOCK,
        }
    };
    let sizes = [problem.batch, problem.m, problem.n, problem.k];
    let most = (problem.k / 256).clamp(1, (problem.processors / 3).max(1));
    let measured = gpu
        .measured(|known| (known.key.sizes, known.key.precision) == (sizes, precision(product)))
        .filter(|known| gpu.tuning.tile.is_none() && known.splits <= (problem.k / 64).max(1));
    if let Some(splits) = gpu.tuning.splits.or(measured.map(|known| known.splits)) {
        return vec![candidate(splits)];
    }
    let mut all = Vec::from_iter((1..=most).map(candidate));
    all.sort_by(|a, b| a.time.total_cmp(&b.time));
    // A sweep tries the runners-up too.
    let close = all[1..].iter().take_while(|own| own.time <= 1.25 * all[0].time).count();
    all.split_off((gpu.tuning.constant("split_rank", 0) as usize).min(close))
}
