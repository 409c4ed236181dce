//! How many cycles a product takes with each tile.
//!
//! The sm_90a constants are fitted to 2,300 timings on an H100: the products of seven networks, each
//! with up to 16 tiles. They predict a time to about 11%, and pick a tile within 5% of the best.

use tensorweld_ir::DType;

use crate::tile::{Epilogue, HopperTile, PortableTile, Problem, Tile, count_of};

/// Cycles in a microsecond.
pub const CLOCK: f64 = 1755.0;
/// Cycles that any launch takes beyond its work.
pub const LAUNCH: f64 = 2500.0;
/// Bytes that memory delivers in a cycle.
pub const MEMORY_RATE: f64 = 1600.0;

/// The tiles, fastest first, each with its cycles.
pub fn ranked(
    problem: &Problem,
    splits: i64,
    epilogue: Epilogue,
    tiles: &[Tile],
) -> Vec<(f64, Tile)> {
    // The two kernels cannot share a launch. The neighbours of a large product are likely to be sm_90a
    // ones, and those of a short f32 product portable ones.
    let is_short = problem.batch * problem.m * problem.n * problem.k < 1 << 26;
    let has_hopper = tiles.iter().any(|tile| matches!(tile, Tile::Hopper(_)));
    let apart = match problem.dtype {
        DType::F32 if is_short => -LAUNCH,
        _ if !has_hopper || problem.m.max(problem.n) < 512 => 0.0,
        _ => 2.0 * LAUNCH,
    };
    let timed = |&tile: &Tile| match tile {
        Tile::Portable(own) => (own.cycles(problem, splits, epilogue) + apart.max(0.0), tile),
        Tile::Hopper(own) => (own.cycles(problem, splits, epilogue) - apart.min(0.0), tile),
    };
    let mut all = Vec::from_iter(tiles.iter().map(timed));
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all
}

/// The time of a product's `own` work beside its memory traffic, which overlap imperfectly.
fn with_traffic(own: f64, problem: &Problem, splits: i64, epilogue: Epilogue) -> f64 {
    let [batch, m, n, k] = [problem.batch, problem.m, problem.n, problem.k].map(|size| size as f64);
    // Patches are mostly in L2.
    let operands = (if problem.gathers { n } else { m + n }) * k * problem.dtype.size() as f64;
    let results = m * n * (epilogue.bytes * splits) as f64 / problem.accumulators as f64;
    let traffic = batch * (operands + results) / (1.08 * MEMORY_RATE);
    // Square roots are exact on every host, so all make the same choice.
    (own * own * own * own + traffic * traffic * traffic * traffic).sqrt().sqrt()
}

impl PortableTile {
    fn cycles(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> f64 {
        let size = problem.dtype.size() as i64;
        let tiles =
            problem.batch * splits * count_of(problem.m, self.m) * count_of(problem.n, self.n);
        let steps = count_of(problem.k * size, self.depth_bytes * splits);
        let rate = match (problem.dtype, problem.tf32) {
            (DType::F32, false) => 70.0,
            (DType::F32, true) => 400.0,
            _ => 1000.0,
        };
        let multiplying = (self.m * self.n * self.depth_bytes / size) as f64 / rate;
        let loading = ((self.m + self.n) * self.depth_bytes) as f64 / 32.0;
        let finishing = (self.m * self.n) as f64
            * (epilogue.operations as f64 / 60.0 + epilogue.bytes as f64 / 24.0);
        let each = steps as f64 * multiplying.max(loading) + finishing + 400.0;
        with_traffic(count_of(tiles, problem.processors) as f64 * each, problem, splits, epilogue)
    }
}

/// The cycles of one sm_90a tile.
struct Phases {
    multiplying: f64,
    /// What its epilogue's instructions take of the multiprocessor.
    issuing: f64,
    /// All of its epilogue, with the waits for memory.
    finishing: f64,
}

impl HopperTile {
    /// How many tiles there are, and the cycles that each adds to its block's time.
    pub(crate) fn work(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> (i64, f64) {
        let tiles = self.tiles(problem, splits);
        let Phases { multiplying, issuing, finishing } = self.phases(problem, splits, epilogue);
        let in_turns = (multiplying + 0.19 * issuing).max(issuing + 0.41 * multiplying);
        let alone = multiplying + finishing;
        (tiles, if self.teams == 1 { alone } else { in_turns.max(alone / 2.0) })
    }

    fn cycles(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> f64 {
        let (tiles, each) = self.work(problem, splits, epilogue);
        let Phases { multiplying, finishing, .. } = self.phases(problem, splits, epilogue);
        let busy =
            (count_of(tiles, problem.processors) - 1) as f64 * each + multiplying + finishing;
        // Another size of block has no chance of sharing a launch.
        let alone = if self.is_sociable() { 0.0 } else { LAUNCH };
        let start = 1500.0 + alone + 5000.0 * (self.cluster_m * self.cluster_n - 1) as f64;
        start + with_traffic(busy, problem, splits, epilogue)
    }

    fn tiles(&self, problem: &Problem, splits: i64) -> i64 {
        let down = count_of(problem.m, self.m * self.cluster_m) * self.cluster_m;
        let across = count_of(problem.n, self.n * self.cluster_n) * self.cluster_n;
        problem.batch * splits * down * across
    }

    /// One step of 128 bytes of k: the slowest of the tensor cores, L2, shared memory and the producer.
    fn step(&self, problem: &Problem) -> f64 {
        let loaded = 128 * (self.m / self.cluster_n + self.n / self.cluster_m);
        let [a, b] = problem.are_arranged.map(i64::from);
        let (arranged, multiplied) = (self.m * a + self.n * b, self.m + self.m * self.n / 64);
        // Shared memory moves a line in a cycle, for the producer and the tensor cores together.
        let lines = match problem.tf32 {
            _ if arranged == 0 => 0,
            true => self.m + self.n + 2 * arranged + multiplied,
            false => self.m + self.n + 3 * (arranged + multiplied),
        };
        let limits = [
            (self.m * self.n) as f64 / 32.9,
            loaded as f64 / 47.1,
            (self.m + self.n) as f64 * 2.43,
            lines as f64 * 1.1,
            if problem.gathers { self.m as f64 * 4.34 } else { 0.0 },
            if problem.unpacks { self.n as f64 * 4.0 } else { 0.0 },
        ];
        limits.into_iter().fold(0.0, f64::max)
    }

    fn phases(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> Phases {
        const L2_BYTES: i64 = 40_000_000;
        let (size, cluster) = (problem.dtype.size() as i64, self.cluster_m * self.cluster_n);
        // Tiles that take turns are long done with a slice of k by the time a neighbour wants it.
        let outgrows_l2 = (problem.m + problem.n).saturating_mul(problem.k) > L2_BYTES / size;
        let drifts = self.teams > 1 && cluster == 1 && problem.k > 2048 * splits && outgrows_l2;
        let slowdown = if drifts { 1.026 } else { 1.0 + 0.019 * (cluster - 1) as f64 };
        let multiplying =
            count_of(problem.k * size, 128 * splits) as f64 * self.step(problem) * slowdown;

        let (points, is_direct) =
            ((self.m * self.n / problem.accumulators) as f64, epilogue.direct_stores > 0);
        let instructions = epilogue.operations as f64 + if is_direct { 3.8 } else { 5.0 };
        let issuing = points / 128.0 * instructions * 2.4;
        if is_direct {
            // Its stores drain behind the next tile's products.
            return Phases { multiplying, issuing, finishing: issuing };
        }
        let (chunk, groups) = (self.chunk(problem), self.team_groups as f64);
        let held = epilogue.loaded_bytes * chunk / 8
            * (1 + i64::from(self.loads_ahead(problem, epilogue)));
        let others = if problem.has_busy_producer() { 60 } else { 48 };
        let needed =
            (self.accumulators() + others + 9 * epilogue.vectors) as f64 + 1.24 * held as f64;
        let spilling = 1.0 + 0.013 * (needed - self.registers(problem) as f64).max(0.0);
        let chunks = points / (64 * chunk) as f64;
        let waiting = (issuing + chunks * epilogue.loaded_bytes as f64 * 470.0) / groups;
        // Blocks finish in step, so they share memory's bandwidth.
        let sharers = self.tiles(problem, splits).min(problem.processors);
        let moving = points * (epilogue.bytes * sharers) as f64 / (1.24 * MEMORY_RATE);
        let finishing = (issuing.max(waiting) * spilling).max(moving);
        Phases { multiplying, issuing: issuing * spilling, finishing }
    }
}
