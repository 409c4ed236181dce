//! The kernels of flash attention, and how each is cut into tiles.

use tensorweld_ir::kernel::{AttentionShape, MASK_TILE, Modifier};

use crate::gpu::Gpu;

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
    /// The warpgroups do not wait for each other at each step, which takes one of the stages.
    pub drift: bool,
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

    pub fn function(self) -> String {
        match self {
            Pass::KeyGradients { of_keys, of_values } => {
                format!("key_gradients<{of_keys}, {of_values}>")
            }
            _ => self.name().to_owned(),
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
        let notes = if self.owns_keys() { 12 } else { 0 };
        let (barriers, list) = (16 * tiles.stages, 8 + 4 * self.most_tiles(shape));
        tiles.own * own + tiles.stages * tiles.streamed * (key + value + notes) + barriers + list
    }

    fn tiles(self, shape: &AttentionShape, gpu: Gpu) -> Option<Tiles> {
        let mut tiles = self.fastest(shape, gpu);
        while self.shared_bytes(shape, tiles) > gpu.device.shared_bytes {
            tiles = match tiles {
                Tiles { stages: 3.., .. } => Tiles { stages: 2, drift: false, ..tiles },
                Tiles { streamed: 64, .. } | Tiles { streamed: 32, own: 64, .. } => {
                    Tiles { streamed: tiles.streamed / 2, ..tiles }
                }
                Tiles { own: 128.., .. } => Tiles { own: 64, ..tiles },
                _ => return None,
            };
        }
        // Blocks that shared memory has no room for need no registers.
        let room = (228 << 10) / (self.shared_bytes(shape, tiles) + 1024);
        let tuned =
            |name: &str, default| gpu.tuning.constant(&format!("{}.{name}", self.name()), default);
        Some(Tiles {
            own: tuned("own", tiles.own),
            streamed: tuned("streamed", tiles.streamed),
            stages: tuned("stages", tiles.stages),
            resident: tuned("resident", tiles.resident.min(room)),
            drift: tuned("drift", tiles.drift.into()) == 1,
        })
    }

    /// Were there room for it.
    fn fastest(self, shape: &AttentionShape, gpu: Gpu) -> Tiles {
        // With few blocks, time is the longest block's; with many, what fits on a multiprocessor counts.
        let is_sparse = (shape.batch * shape.heads * shape.queries.div_ceil(64)).at_bounds()
            <= 3 * gpu.processors();
        let usual = Tiles { own: 64, streamed: 64, stages: 2, resident: 2, drift: false };
        let width = shape.width.max(shape.value_width);
        let plain = match (self, width, has_warpgroups(shape, gpu)) {
            (_, ..=64, _) if shape.dtype.size() == 4 => {
                Tiles { streamed: 32, resident: 3, ..usual }
            }
            (_, _, _) if shape.dtype.size() == 4 => Tiles { streamed: 32, ..usual },
            (Pass::Forward | Pass::QueryGradients, 129.., true) => {
                Tiles { own: 128, resident: 1, ..usual }
            }
            (Pass::Forward, 65.., true) => Tiles { own: 128, ..usual },
            (Pass::QueryGradients, 65.., true) => Tiles { own: 128, resident: 1, ..usual },
            (Pass::KeyGradients { .. }, 65.., true) | (Pass::Forward, 65..=128, false) => usual,
            (_, 65.., false) => Tiles { streamed: 32, ..usual },
            (Pass::Forward, _, false) => Tiles { resident: 3, ..usual },
            (_, _, false) => usual,
            (Pass::Forward, ..) if is_sparse => Tiles { stages: 3, resident: 3, ..usual },
            (Pass::Forward, ..=32, _) => Tiles { own: 128, resident: 3, ..usual },
            (Pass::Forward, ..) => Tiles { resident: 5, ..usual },
            (Pass::KeyGradients { .. }, ..) if !is_sparse => {
                Tiles { stages: 3, resident: 3, ..usual }
            }
            _ => Tiles { resident: 3, ..usual },
        };
        // A model's own code needs registers too.
        let is_modified =
            [Modifier::Score, Modifier::Mask, Modifier::Factor].map(|own| shape.has(own));
        match (self, width) {
            _ if is_modified == [false; 3] => plain,
            (Pass::Forward, ..=64) => Tiles { own: 64, resident: plain.resident.min(4), ..plain },
            (Pass::Forward, ..=128) => usual,
            _ => plain,
        }
    }
}
