//! The tiles that a product can be cut into.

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
    /// The left operand is patches.
    pub gathers: bool,
    /// Two for a pair.
    pub accumulators: i64,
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
    /// Loaded and stored.
    pub bytes: i64,
    pub loaded_bytes: i64,
    pub has_sums: bool,
    /// It loads at positions that it has loaded, which takes many registers.
    pub looks_up: bool,
    /// With sums: how many vectors of loads and sums a thread holds at once.
    pub vectors: i64,
    /// It is direct, with this many stores; or zero.
    pub direct_stores: i64,
}

impl Epilogue {
    /// Column sums fix the kernel before the rest of the epilogue is known.
    pub const WITH_SUMS: Epilogue =
        Epilogue { operations: 8, bytes: 4, has_sums: true, ..Epilogue::NONE };
    pub const NONE: Epilogue = Epilogue {
        operations: 0,
        bytes: 0,
        loaded_bytes: 0,
        has_sums: false,
        looks_up: false,
        vectors: 0,
        direct_stores: 0,
    };
    pub const PLAIN: Epilogue =
        Epilogue { operations: 2, bytes: 2, direct_stores: 1, ..Epilogue::NONE };
    pub const PARTIAL: Epilogue = Epilogue { operations: 1, bytes: 4, ..Epilogue::NONE };

    pub const CLASSES: [&str; 5] = ["sums", "wide", "loads", "busy", "plain"];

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tile {
    Portable(PortableTile),
    Hopper(HopperTile),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

pub const PORTABLE: [PortableTile; 4] = [
    PortableTile { m: 128, n: 128, depth_bytes: 64, stages: 4, warps: [2, 4, 1] },
    PortableTile { m: 64, n: 64, depth_bytes: 128, stages: 4, warps: [2, 2, 2] },
    PortableTile { m: 32, n: 32, depth_bytes: 256, stages: 5, warps: [2, 2, 2] },
    PortableTile { m: 16, n: 16, depth_bytes: 512, stages: 6, warps: [1, 1, 8] },
];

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
            gathers: false,
            accumulators: 1,
            unpacks: false,
            are_arranged: [product.dtype == DType::F32; 2],
            processors: device.processors,
        }
    }

    /// Whether filling an sm_90a tile takes a whole warpgroup and its registers.
    pub fn has_busy_producer(&self) -> bool {
        self.gathers || self.unpacks || self.are_arranged != [false; 2]
    }
}

pub fn count_of(length: i64, piece: i64) -> i64 {
    (length + piece - 1) / piece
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

    /// Products with such tiles have blocks of one size, and so can share a launch.
    pub fn is_sociable(&self) -> bool {
        self.teams * self.team_groups == 2 && self.cluster_m * self.cluster_n == 1
    }

    /// What each consumer thread has, once the producer has given up most of its own.
    pub(crate) fn registers(&self, problem: &Problem) -> i64 {
        match self.teams * self.team_groups {
            _ if problem.has_busy_producer() => 200,
            ..=2 => 232,
            3 => 160,
            _ => 112,
        }
    }

    /// How many registers a consumer's accumulators take.
    pub(crate) fn accumulators(&self) -> i64 {
        self.m * self.n / (128 * self.team_groups)
    }

    /// How many columns a row epilogue takes at a time.
    pub(crate) fn chunk(&self, problem: &Problem) -> i64 {
        let is_narrow =
            self.teams * self.team_groups * problem.accumulators > 2 || self.n % 64 != 0;
        if is_narrow { 32 } else { 64 }
    }

    /// Whether that has the registers to load for one chunk while it finishes another.
    pub(crate) fn loads_ahead(&self, problem: &Problem, epilogue: Epilogue) -> bool {
        let spare = self.registers(problem) - self.accumulators() - 36;
        epilogue.loaded_bytes * self.chunk(problem) / 8 <= spare / 2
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
}

impl fmt::Display for HopperTile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let HopperTile { m, n, teams, team_groups, cluster_m, cluster_n } = self;
        write!(f, "{m}x{n}x{teams}x{team_groups}x{cluster_m}x{cluster_n}")
    }
}

impl Tile {
    pub fn all() -> impl Iterator<Item = Tile> {
        PORTABLE
            .into_iter()
            .map(Tile::Portable)
            .chain(HopperTile::all().into_iter().map(Tile::Hopper))
    }

    /// Whether it leaves a short product free to share its neighbours' launch.
    pub fn is_sociable(&self) -> bool {
        !matches!(self, Tile::Hopper(own) if !own.is_sociable())
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Tile::Portable(own) => write!(f, "{}x{}", own.m, own.n),
            Tile::Hopper(own) => own.fmt(f),
        }
    }
}
