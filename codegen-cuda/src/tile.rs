//! The tiles that a product can be cut into, and a model of how long each takes on an H100.

use std::fmt;

use tensorweld_ir::DType;
use tensorweld_ir::kernel::Product;
use tensorweld_ir::target::Device;

/// A product's sizes at their bounds, and the multiprocessors that share it.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub dtype: DType,
    pub tf32: bool,
    /// The right operand is computed on its way in.
    pub unpacks: bool,
    /// Whether each operand is f32 that an sm_90a producer arranges in shared memory.
    pub are_arranged: [bool; 2],
    pub processors: i64,
}

/// What an epilogue does for each element.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub operations: i64,
    pub bytes: i64,
    pub has_sums: bool,
    /// It loads at positions that it has loaded, which takes many registers.
    pub looks_up: bool,
    /// With sums: how many vectors of loads and sums a thread holds at once.
    pub vectors: i64,
    /// It is direct, with this many stores; or zero.
    pub direct_stores: i64,
}

impl Epilogue {
    /// Column sums fix the tile before the rest of the epilogue is known.
    pub const WITH_SUMS: Epilogue =
        Epilogue { operations: 20, bytes: 6, has_sums: true, ..Epilogue::NONE };
    pub const NONE: Epilogue = Epilogue {
        operations: 0,
        bytes: 0,
        has_sums: false,
        looks_up: false,
        vectors: 0,
        direct_stores: 0,
    };
    pub const PLAIN: Epilogue =
        Epilogue { operations: 2, bytes: 2, direct_stores: 1, ..Epilogue::NONE };
    pub const PARTIAL: Epilogue = Epilogue { operations: 1, bytes: 4, ..Epilogue::NONE };

    /// Epilogues of one class like the same tiles.
    pub fn class(self) -> &'static str {
        match self {
            Epilogue { has_sums: true, .. } => "sums",
            Epilogue { bytes: 5.., direct_stores: 0, .. } => "wide",
            Epilogue { direct_stores: 0, .. } => "loads",
            Epilogue { operations: 8.., .. } => "busy",
            _ => "plain",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Tile {
    Portable(PortableTile),
    Hopper(HopperTile),
}

#[derive(Clone, Copy, Debug)]
pub struct PortableTile {
    pub m: i64,
    pub n: i64,
    pub depth_bytes: i64,
    pub stages: i64,
    /// How the eight warps divide m, n and k.
    pub warps: [i64; 3],
}

/// A tile of the sm_90a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HopperTile {
    pub m: i64,
    pub n: i64,
    /// One, or two that take turns.
    pub teams: i64,
    /// The warpgroups that share a tile's rows.
    pub team_groups: i64,
    /// At most one of the two is more than one.
    /// A cluster costs about 1.5 µs to start, so it pays only in long products.
    pub cluster_m: i64,
    pub cluster_n: i64,
}

const PORTABLE: [PortableTile; 4] = [
    PortableTile { m: 128, n: 128, depth_bytes: 64, stages: 4, warps: [2, 4, 1] },
    PortableTile { m: 64, n: 64, depth_bytes: 128, stages: 4, warps: [2, 2, 2] },
    PortableTile { m: 32, n: 32, depth_bytes: 256, stages: 5, warps: [2, 2, 2] },
    PortableTile { m: 16, n: 16, depth_bytes: 512, stages: 6, warps: [1, 1, 8] },
];

/// Cycles in a microsecond.
pub const CLOCK: f64 = 1755.0;
/// Cycles that any launch takes beyond its work.
pub const LAUNCH: f64 = 2500.0;
/// Bytes that memory delivers in a cycle.
pub const MEMORY_RATE: f64 = 1600.0;

impl Problem {
    pub fn of(product: &Product, device: &Device) -> Problem {
        let [batch, m, n, k] =
            [product.batch, product.m, product.n, product.k].map(|size| size.at_bounds().max(1));
        Problem {
            batch,
            m,
            n,
            k,
            dtype: product.dtype,
            tf32: product.tf32,
            unpacks: false,
            are_arranged: [product.dtype == DType::F32; 2],
            processors: device.processors,
        }
    }
}

pub fn count_of(length: i64, piece: i64) -> i64 {
    (length + piece - 1) / piece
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
            * (epilogue.operations as f64 / 100.0 + epilogue.bytes as f64 / 24.0);
        count_of(tiles, problem.processors) as f64
            * (steps as f64 * multiplying.max(loading) + finishing + 400.0)
    }
}

impl HopperTile {
    /// Every tile that fits in registers.
    pub fn all() -> Vec<HopperTile> {
        let one_team = |m, n, team_groups| HopperTile {
            m,
            n,
            teams: 1,
            team_groups,
            cluster_m: 1,
            cluster_n: 1,
        };
        let two_teams = |m, n, team_groups| HopperTile { teams: 2, ..one_team(m, n, team_groups) };
        let shapes = [
            one_team(128, 256, 2),
            one_team(256, 128, 2),
            one_team(192, 192, 3),
            one_team(128, 192, 2),
            one_team(192, 128, 3),
            two_teams(128, 128, 1),
            two_teams(128, 128, 2),
            one_team(128, 128, 2),
            two_teams(128, 64, 1),
            two_teams(64, 128, 1),
            two_teams(64, 64, 1),
            one_team(128, 96, 2),
            one_team(128, 64, 2),
            one_team(128, 32, 2),
            one_team(256, 64, 2),
        ];
        let clustered =
            |tile| [tile, HopperTile { cluster_m: 2, ..tile }, HopperTile { cluster_n: 2, ..tile }];
        shapes.into_iter().flat_map(clustered).collect()
    }

    /// Those that have room for the three sets of accumulators that exact f32 takes.
    pub fn for_exact_f32() -> Vec<HopperTile> {
        let all = HopperTile::all().into_iter();
        all.filter(|tile| tile.is_sociable() && tile.teams == 1 && tile.m == 128 && tile.n <= 96)
            .collect()
    }

    /// Whether its accumulators leave most of a thread's registers free.
    pub(crate) fn is_roomy(&self) -> bool {
        self.is_sociable() && self.m * self.n <= 64 * 128 * self.team_groups
    }

    /// The tile, or if the epilogue would then spill, a narrower one that leaves as many partial sums.
    pub(crate) fn narrowed_for(self, epilogue: Epilogue, has_busy_producer: bool) -> HopperTile {
        const PER_VECTOR: i64 = 12;
        const FOR_THE_REST: i64 = 24;
        let fits = |tile: &HopperTile| {
            let accumulators = tile.m * tile.n / (128 * tile.team_groups);
            accumulators + PER_VECTOR * epilogue.vectors + FOR_THE_REST
                <= tile.registers(has_busy_producer)
        };
        let mut narrower = [self.n, 128, 64]
            .into_iter()
            .filter(|&n| n <= self.n)
            .map(|n| HopperTile { n, ..self });
        narrower.clone().find(fits).or(narrower.next_back()).unwrap_or(self)
    }

    /// Products with such tiles have blocks of one size, and so can share a launch.
    pub fn is_sociable(&self) -> bool {
        self.teams * self.team_groups == 2 && self.cluster_m * self.cluster_n == 1
    }

    /// What each consumer thread has, once the producer has given up most of its own.
    pub(crate) fn registers(&self, has_busy_producer: bool) -> i64 {
        match self.teams * self.team_groups {
            _ if has_busy_producer => 200,
            ..=2 => 232,
            3 => 160,
            _ => 112,
        }
    }

    /// The stages of the ring and the bytes of all shared memory, when the right operand takes up
    /// `b_rows`, each operand is in `parts`, and each consumer warp has `staging_bytes`.
    pub(crate) fn shared_memory(
        &self,
        b_rows: i64,
        parts: i64,
        staging_bytes: i64,
        room: i64,
    ) -> (i64, i64) {
        const BARRIER_BYTES: i64 = 256;
        let rest = 4 * self.teams * self.team_groups * staging_bytes + BARRIER_BYTES;
        let stage = parts * (self.m + b_rows) * 128;
        let stages = ((room - rest) / stage).min(8);
        (stages, stages * stage + rest)
    }

    /// How many tiles there are, and the cycles that each adds to its block's time.
    pub(crate) fn work(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> (i64, f64) {
        let (tiles, multiplying, finishing) = self.phases(problem, splits, epilogue);
        (tiles, if self.teams == 1 { multiplying + finishing } else { multiplying.max(finishing) })
    }

    /// How many tiles there are, and the cycles of each one's products and of its epilogue.
    fn phases(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> (i64, f64, f64) {
        let cluster = self.cluster_m * self.cluster_n;
        let down = count_of(problem.m, self.m * self.cluster_m);
        let tiles =
            problem.batch * splits * down * count_of(problem.n, self.n * self.cluster_n) * cluster;
        let area = (self.m * self.n) as f64;
        let loaded = 128 * (self.m / self.cluster_n + self.n / self.cluster_m);
        // Tiles that take turns are long done with a slice of k by the time a neighbour wants it.
        let drift = if self.teams > 1 && problem.k > 2048 * splits { 1.05 } else { 1.0 };
        let step = (area / 29.0).max(loaded as f64 / 55.0).max((self.m + self.n) as f64 * 2.35);
        let step = if problem.unpacks { step.max(self.n as f64 * 4.0) } else { step };
        let [a, b] = problem.are_arranged.map(i64::from);
        let (arranged, multiplied) = (self.m * a + self.n * b, self.m + self.m * self.n / 64);
        // Shared memory moves a line in a cycle, for the producer and the tensor cores together.
        let lines = match problem.tf32 {
            _ if arranged == 0 => 0,
            true => self.m + self.n + 2 * arranged + multiplied,
            false => self.m + self.n + 3 * (arranged + multiplied),
        };
        let step = step.max(1.1 * lines as f64);
        let step = step * drift * (1.0 + 0.03 * (cluster - 1) as f64);
        let multiplying =
            count_of(problem.k * problem.dtype.size() as i64, 128 * splits) as f64 * step;
        // Blocks finish in step, so they share memory's bandwidth.
        let moving =
            epilogue.bytes as f64 * tiles.min(problem.processors) as f64 / (1.2 * MEMORY_RATE);
        let computing = epilogue.operations as f64 / 100.0;
        if epilogue.direct_stores > 0 {
            // Its stores drain behind the next tile's products.
            let finishing = area * (computing + 0.02 * epilogue.direct_stores as f64);
            return (tiles, multiplying.max(area * moving - finishing), finishing);
        }
        (tiles, multiplying, area * (moving.max(computing) + 0.04))
    }

    fn cycles(&self, problem: &Problem, splits: i64, epilogue: Epilogue) -> f64 {
        let (tiles, multiplying, finishing) = self.phases(problem, splits, epilogue);
        let rounds = count_of(tiles, problem.processors) as f64;
        let start = 2000.0 + 2500.0 * (self.cluster_m * self.cluster_n - 1) as f64;
        match self.teams {
            1 => start + rounds * (multiplying + finishing),
            _ => start + rounds * multiplying.max(finishing) + multiplying.min(finishing),
        }
    }
}

impl fmt::Display for HopperTile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let HopperTile { m, n, teams, team_groups, cluster_m, cluster_n } = self;
        write!(f, "{m}x{n}x{teams}x{team_groups}x{cluster_m}x{cluster_n}")
    }
}

/// The fastest of the portable tiles and these, and its cycles. A lone one is there to be measured.
pub fn choose(
    problem: &Problem,
    splits: i64,
    epilogue: Epilogue,
    hopper: &[HopperTile],
) -> (f64, Tile) {
    // The two kernels cannot share a launch. The neighbours of a large product are likely to be sm_90a
    // ones, and those of a short f32 product portable ones.
    let is_short = problem.batch * problem.m * problem.n * problem.k < 1 << 26;
    let apart = match problem.dtype {
        DType::F32 if is_short => -LAUNCH,
        _ if hopper.is_empty() || problem.m.max(problem.n) < 512 => 0.0,
        _ => LAUNCH,
    };
    let timed = |tile: Tile| match tile {
        Tile::Portable(own) => (own.cycles(problem, splits, epilogue) + apart.max(0.0), tile),
        Tile::Hopper(own) => (own.cycles(problem, splits, epilogue) - apart.min(0.0), tile),
    };
    let first = match hopper {
        &[only] => return timed(Tile::Hopper(only)),
        _ => timed(Tile::Portable(PORTABLE[0])),
    };
    let all =
        PORTABLE.into_iter().map(Tile::Portable).chain(hopper.iter().copied().map(Tile::Hopper));
    all.map(timed).fold(first, |best, own| if own.0 < best.0 { own } else { best })
}

/// The fastest of these tiles for a product that only the sm_90a kernel can do.
pub fn fastest(problem: &Problem, epilogue: Epilogue, hopper: &[HopperTile]) -> HopperTile {
    const ROOMY: HopperTile =
        HopperTile { m: 128, n: 128, teams: 1, team_groups: 2, cluster_m: 1, cluster_n: 1 };
    let cycles = |tile: &HopperTile| tile.cycles(problem, 1, epilogue);
    hopper.iter().copied().min_by(|a, b| cycles(a).total_cmp(&cycles(b))).unwrap_or(ROOMY)
}
