//! The kernels of flash attention, and how each is cut into tiles.

use tensorweld_ir::kernel::{AttentionShape, MASK_TILE, Modifier};

use crate::gpu::Gpu;
use crate::tile::count_of;

const WIDEST: i64 = 256;

/// One of the functions of `attention.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    QueryGradients,
    KeyGradients { of_keys: bool, of_values: bool },
}

#[derive(Clone, Copy)]
pub struct Tiles {
    /// The rows that a block keeps, and those of each tile that it streams past them.
    pub own: i64,
    pub streamed: i64,
    pub stages: i64,
    pub resident: i64,
    /// For how many tasks' own rows a block has room.
    pub slots: i64,
    /// The forward pass starts a step's products before it has finished the step before.
    pub overlaps: bool,
    /// The warpgroups start their steps in turn.
    pub take_turns: bool,
    /// The fewest that a thread which only loads is left with.
    pub loading_registers: i64,
}

impl Tiles {
    const PLAIN: Tiles = Tiles {
        own: 64,
        streamed: 64,
        stages: 2,
        resident: 1,
        slots: 1,
        overlaps: false,
        take_turns: false,
        loading_registers: 32,
    };
}

/// Whether the products are `wgmma`s.
pub fn has_warpgroups(shape: &AttentionShape, gpu: Gpu) -> bool {
    gpu.is_hopper() && shape.dtype.size() == 2
}

/// The keys' and the values' widths, filled up to whole instructions.
pub fn padded_widths(shape: &AttentionShape) -> [i64; 2] {
    let unit = if shape.dtype.size() == 2 { 16 } else { 32 };
    [shape.width, shape.value_width].map(|width| (width + unit - 1) / unit * unit)
}

/// In their order, if there are kernels for this attention.
pub fn passes(shape: &AttentionShape, gpu: Gpu) -> Option<Vec<(Pass, Tiles)>> {
    let fits = |width: i64| width <= WIDEST && width * shape.dtype.size() as i64 % 16 == 0;
    if !fits(shape.width) || !fits(shape.value_width) {
        return None;
    }
    let of = |of_keys, of_values| Pass::KeyGradients { of_keys, of_values };
    let passes = match padded_widths(shape).iter().sum() {
        _ if !shape.is_gradient => vec![Pass::Forward],
        _ if !shape.gives_keys => vec![Pass::QueryGradients],
        ..=WIDEST => vec![Pass::QueryGradients, of(true, true)],
        _ => vec![Pass::QueryGradients, of(true, false), of(false, true)],
    };
    passes.into_iter().map(|pass| Some((pass, pass.tiles(shape, gpu)?))).collect()
}

impl Pass {
    pub fn name(self) -> &'static str {
        match self {
            Pass::Forward => "forward",
            Pass::QueryGradients => "query_gradients",
            Pass::KeyGradients { of_keys: true, .. } => "key_gradients",
            Pass::KeyGradients { .. } => "value_gradients",
        }
    }

    pub fn owns_keys(self) -> bool {
        matches!(self, Pass::KeyGradients { .. })
    }

    /// How many entries a block's list of tiles has room for.
    pub fn most_tiles(self, shape: &AttentionShape) -> i64 {
        let length = if self.owns_keys() { shape.queries } else { shape.keys };
        if shape.has(Modifier::Mask) { length.at_bounds() / MASK_TILE + 1 } else { 1 }
    }

    pub fn shared_bytes(self, shape: &AttentionShape, tiles: Tiles) -> i64 {
        let [key, value] =
            padded_widths(shape).map(|width| (width * shape.dtype.size() as i64 + 127) / 128 * 128);
        let own = if self == Pass::Forward { key.max(value) } else { key + value };
        let notes = 12 * if self.owns_keys() { tiles.streamed } else { 2 };
        let stage = tiles.streamed * (key + value) + notes;
        let (barriers, lists) = (32 * tiles.stages + 88, 2 * (4 + 4 * self.most_tiles(shape)));
        tiles.slots * tiles.own * own + tiles.stages * stage + barriers + lists
    }

    fn tiles(self, shape: &AttentionShape, gpu: Gpu) -> Option<Tiles> {
        let is_hopper = has_warpgroups(shape, gpu);
        let tiles = match is_hopper {
            true => self.fastest_on_hopper(shape, gpu),
            false => self.fastest_portable(shape),
        };
        let tuned =
            |name: &str, default| gpu.tuning.constant(&format!("{}.{name}", self.name()), default);
        let mut tiles = Tiles {
            own: tuned("own", tiles.own),
            streamed: tuned("streamed", tiles.streamed),
            stages: tuned("stages", tiles.stages),
            resident: tuned("resident", tiles.resident),
            slots: tuned("slots", tiles.slots),
            overlaps: tuned("overlaps", tiles.overlaps.into()) == 1,
            take_turns: tuned("turns", tiles.take_turns.into()) == 1,
            loading_registers: tuned("loading", tiles.loading_registers),
        };
        let room = |tiles| (228 << 10) / (self.shared_bytes(shape, tiles) + 1024);
        while self.shared_bytes(shape, tiles) > gpu.device.shared_bytes
            || (is_hopper && room(tiles) < tiles.resident)
        {
            tiles = match tiles {
                Tiles { stages: 3.., .. } => Tiles { stages: tiles.stages - 1, ..tiles },
                Tiles { slots: 2, .. } => Tiles { slots: 1, ..tiles },
                Tiles { resident: 2.., .. } if is_hopper => {
                    Tiles { resident: tiles.resident - 1, ..tiles }
                }
                Tiles { streamed: 65.., .. } => Tiles { streamed: 64, ..tiles },
                Tiles { streamed: 33.., .. } => Tiles { streamed: 32, ..tiles },
                Tiles { own: 128.., .. } => Tiles { own: 64, take_turns: false, ..tiles },
                Tiles { streamed: 32, .. } => Tiles { streamed: 16, ..tiles },
                _ => return None,
            };
        }
        // Blocks that shared memory has no room for need no registers.
        Some(Tiles { resident: tiles.resident.min(room(tiles)), ..tiles })
    }

    /// Were there room for it. Warpgroups that share a block share its loads, and those in blocks of their own
    /// never wait for each other, which suits short, ragged or few tasks.
    fn fastest_on_hopper(self, shape: &AttentionShape, gpu: Gpu) -> Tiles {
        let [queries, keys] = [shape.queries, shape.keys].map(|length| length.at_bounds().max(1));
        let (rows, passing) = if self.owns_keys() { (keys, queries) } else { (queries, keys) };
        let fills = |own: i64| {
            let tasks = (shape.batch * shape.heads).at_bounds() * count_of(rows, own);
            let is_whole = 8 * count_of(rows, own) * own <= 9 * 64 * count_of(rows, 64);
            let is_long = !shape.causal || passing >= 4 * own;
            is_whole && is_long && 2 * tasks >= 3 * gpu.processors()
        };
        // Steps of one size, with as little as can be past the end.
        let even = |most: i64| match shape.causal {
            true => most,
            false => count_of(count_of(passing, count_of(passing, most)), 16) * 16,
        };
        let usual = Tiles { stages: 4, slots: 2, overlaps: true, ..Tiles::PLAIN };
        let apart = |resident| Tiles { resident, ..usual };
        let together =
            |own, streamed| Tiles { own, streamed, take_turns: self.owns_keys(), ..usual };
        let is_plain =
            ![Modifier::Score, Modifier::Mask, Modifier::Factor].iter().any(|&own| shape.has(own));
        match (self, shape.width.max(shape.value_width)) {
            (Pass::Forward, ..=64) if !is_plain => Tiles { overlaps: false, ..apart(3) },
            (Pass::Forward, ..=64) if passing > 2048 && fills(192) => together(192, even(128)),
            (Pass::Forward, ..=64) if fills(256) => together(256, even(64)),
            (Pass::QueryGradients, ..=64) if shape.has(Modifier::Factor) => apart(2),
            (Pass::QueryGradients, ..=64) if is_plain && !shape.causal && fills(128) => {
                together(128, even(128))
            }
            (Pass::Forward | Pass::QueryGradients, ..=64) => apart(3),
            (Pass::KeyGradients { .. }, ..=64) if is_plain && fills(128) => {
                Tiles { loading_registers: 24, ..together(128, even(128)) }
            }
            (Pass::Forward, ..=128) if is_plain && fills(128) => together(128, even(128)),
            (_, 65..=128) if fills(128) && !shape.has(Modifier::Mask) => together(128, 64),
            (_, ..=128) => apart(2),
            (Pass::Forward | Pass::KeyGradients { of_keys: false, .. }, _) if fills(128) => {
                Tiles { loading_registers: 24, ..together(128, 64) }
            }
            _ => apart(1),
        }
    }

    fn fastest_portable(self, shape: &AttentionShape) -> Tiles {
        let (streamed, resident) = match (self, shape.width.max(shape.value_width)) {
            (_, ..=64) if shape.dtype.size() == 4 => (32, 3),
            _ if shape.dtype.size() == 4 => (32, 2),
            (Pass::Forward, ..=64) => (64, 3),
            (Pass::Forward, ..=128) | (_, ..=64) => (64, 2),
            _ => (32, 2),
        };
        Tiles { streamed, resident, ..Tiles::PLAIN }
    }
}
