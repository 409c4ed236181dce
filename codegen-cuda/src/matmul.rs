//! Chooses a product's tile, and specialises `matmul.cuh`.

use tensorweld_ir::kernel::{Gathered, Kernel, Matmul, Product, Scalar, Store, Strided};
use tensorweld_ir::{DType, Expr, Var};

use crate::body::conjunction;
use crate::piece::{Family, Geometry, Piece, Writer};
use crate::scalar::stored_type;
use crate::target::{Gpu, PROCESSORS};
use crate::tiles::{self, Epilogue, PortableTile, Problem, Tile};
use crate::{Choice, Key, epilogue, persistent, unpack};

/// One side of a product, as `rows` by `k`.
pub struct Operand<'k> {
    pub strided: &'k Strided,
    pub rows: Expr,
    pub k: Expr,
    pub is_k_major: bool,
    pub pitch: Expr,
}

impl Operand<'_> {
    fn pair(matmul: &Matmul) -> [Operand<'_>; 2] {
        Operand::pairs(matmul).swap_remove(0)
    }

    pub fn twin(matmul: &Matmul) -> Option<Operand<'_>> {
        let [_, b] = Operand::pair(matmul);
        matmul.twin.as_ref().map(|strided| Operand { strided, ..b })
    }

    /// The product's two, and then each addend's.
    pub fn pairs(matmul: &Matmul) -> Vec<[Operand<'_>; 2]> {
        let Product { m, n, k, .. } = matmul.product;
        let addends = matmul.addends.iter().map(|addend| (&addend.a, &addend.b, addend.k));
        let pairs = [(&matmul.a, &matmul.b, k)].into_iter().chain(addends).map(|(a, b, k)| {
            [(a, m, 1), (b, n, 0)].map(|(strided, rows, k_axis)| {
                let is_k_major = strided.strides[k_axis] == Expr::ONE;
                let pitch = strided.strides[if is_k_major { 1 - k_axis } else { k_axis }];
                Operand { strided, rows, k, is_k_major, pitch }
            })
        });
        pairs.collect()
    }

    /// The first matrix's offset and the distance to the next, if that is always the same.
    pub fn batch_stride(&self, batch: Expr) -> Option<(Expr, Expr)> {
        let [first, second] = [0, 1].map(|b| self.strided.offset.with(Var::Batch, b.into()));
        let stride = second - first;
        let is_even = first + stride * Expr::var(Var::Batch, batch) == self.strided.offset;
        (is_even && stride.is_non_negative()).then_some((first, stride))
    }
}

/// Whether filling the tiles takes a whole warpgroup and its registers.
pub fn has_busy_producer(matmul: &Matmul) -> bool {
    matmul.gathered.is_some() || matmul.unpacks()
}

fn problem(matmul: &Matmul) -> Problem {
    Problem { unpacks: matmul.unpacks(), ..Problem::of(&matmul.whole()) }
}

fn key(matmul: &Matmul, epilogue: Epilogue) -> Key {
    let Problem { batch, m, n, k, .. } = Problem::of(&matmul.whole());
    let k_major = Operand::pair(matmul).map(|side| side.is_k_major);
    Key { sizes: [batch, m, n, k], k_major, epilogue: epilogue.class() }
}

fn tile(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Tile {
    let product = &matmul.whole();
    let is_mappable =
        Operand::pair(matmul).iter().all(|side| side.batch_stride(product.batch).is_some());
    let mut hopper = if is_mappable { tiles::hopper_tiles(product, gpu) } else { Vec::new() };
    hopper.retain(|tile| !has_busy_producer(matmul) || tile.is_sociable());
    hopper.retain(|tile| !matmul.unpacks() || tile.n <= 128);
    hopper.retain(|tile| !epilogue.looks_up || tile.is_roomy());
    // Each twin takes whole chunks of the epilogue, and whole slabs if its k is not contiguous.
    let unit = if Operand::pair(matmul)[1].is_k_major { 32 } else { 64 };
    hopper.retain(|tile| matmul.twin.is_none() || tile.n % (2 * unit) == 0);
    match gpu.measured(|known| known.key == key(matmul, epilogue) && known.splits == product.splits)
    {
        Some(known) if !matmul.unpacks() && hopper.len() > 1 && hopper.contains(&known.tile) => {
            Tile::Hopper(known.tile)
        }
        _ if !matmul.addends.is_empty() => {
            Tile::Hopper(tiles::fastest(&problem(matmul), epilogue, &hopper))
        }
        _ => tiles::choose(&problem(matmul), product.splits, epilogue, &hopper).1,
    }
}

/// How many strips the product's column sums have.
pub fn strips(matmul: &Matmul, gpu: Gpu) -> Expr {
    match tile(matmul, Epilogue::WITH_SUMS, gpu) {
        Tile::Portable(tile) => matmul.product.m.div_ceil(tile.m),
        Tile::Hopper(tile) => matmul.product.m.div_ceil(tile.m) * (4 * tile.team_groups),
    }
}

/// What the kernel's body asks of each point.
fn weigh(kernel: &Kernel, gpu: Gpu) -> Epilogue {
    if kernel.stores.iter().any(|store| matches!(store, Store::ColumnSum { .. })) {
        return Epilogue::WITH_SUMS;
    }
    let (by_row, by_col) = (kernel.varies_with(Var::Row), kernel.varies_with(Var::Col));
    let looks_up = kernel.body.iter().any(|value| matches!(value.op, Scalar::Position { .. }));
    let direct = epilogue::direct_stores(kernel).filter(|_| gpu.tuning.constant("direct", 1) == 1);
    let direct_stores = direct.map_or(0, |stores| stores.len() as i64);
    let mut epilogue = Epilogue { looks_up, direct_stores, ..Epilogue::NONE };
    for (_, value) in kernel.body.iter().enumerate().filter(|&(id, _)| by_row[id] && by_col[id]) {
        match value.op {
            Scalar::Load { .. } => epilogue.bytes += value.dtype.size() as i64,
            Scalar::Random(..) => epilogue.operations += 24,
            Scalar::Unary(..) => epilogue.operations += 4,
            _ => epilogue.operations += 1,
        }
    }
    let stored =
        kernel.stores.iter().map(|store| kernel.body[store.value() as usize].dtype.size() as i64);
    Epilogue { bytes: epilogue.bytes + stored.sum::<i64>(), ..epilogue }
}

pub fn piece(kernel: &Kernel, matmul: &Matmul, gpu: Gpu) -> Piece {
    let product = &matmul.product;
    let epilogue = weigh(kernel, gpu);
    let tile = tile(matmul, epilogue, gpu);
    let is_direct = epilogue.direct_stores > 0 && matches!(tile, Tile::Hopper(_));
    let write = if is_direct { epilogue::write_direct } else { epilogue::write };
    let mut out = write(kernel, [product.batch, product.m, product.n, product.k], product.splits);
    let [a, b] = Operand::pair(matmul);
    out.line(format!("using Element = {};", stored_type(product.dtype)));
    out.constants(&[("A_K_MAJOR", a.is_k_major.into()), ("B_K_MAJOR", b.is_k_major.into())]);
    out.constants(&[("GATHERS", matmul.gathered.is_some().into())]);
    out.constants(&[("ACCUMULATORS", matmul.accumulators())]);
    out.constants(&[("UNPACKS", matmul.unpacks().into())]);
    if let Some(unpacker) = kernel.unpacker() {
        let depth = match tile {
            Tile::Portable(tile) => tile.depth_bytes / product.dtype.size() as i64,
            Tile::Hopper(_) => 64,
        };
        out = unpack::write(out, &unpacker, !product.k.is_multiple_of(depth));
    }
    if let Some(Gathered { offset, guard, .. }) = &matmul.gathered {
        let index = |e| out.index(e, &|var| if var == Var::Row { "row" } else { "run" }.into());
        let holds =
            conjunction(guard.iter().map(|&bound| format!("({} >= 0)", index(bound))).collect())
                .replace("&&", "&");
        let (signature, place) =
            ("(Index row, Index run)", format!("b{} + {}", matmul.a.buffer, index(*offset)));
        out.function(format!("const Element* a_run{signature}"), place);
        out.function(format!("bool a_holds{signature}"), holds);
    }
    // Weights come from memory, not from the kernel before, so L2 can have them by the start.
    out.open("TW_INLINE void prefetch_weights(int block) const");
    let sides = Operand::pairs(matmul).into_iter().flatten().skip(matmul.gathered.iter().count());
    for side in (sides.chain(Operand::twin(matmul)).filter(|_| !matmul.unpacks()))
        .filter(|side| kernel.bindings[side.strided.buffer].is_steady && product.batch == Expr::ONE)
    {
        let bytes = if side.is_k_major { side.rows } else { side.k }
            * side.pitch
            * product.dtype.size() as i64;
        if bytes.typical() <= gpu.tuning.constant("prefetched_megabytes", 8) << 20 {
            let (first, bytes) = (out.size(side.strided.offset), out.size(bytes));
            out.line(format!(
                "prefetch_share(b{} + {first}, {bytes}, block, blocks());",
                side.strided.buffer
            ));
        }
    }
    out.close();
    let problem = problem(matmul);
    let mut piece = match tile {
        Tile::Portable(tile) => portable(out, matmul, tile),
        Tile::Hopper(tile) => {
            let mut piece = persistent::piece(out, kernel, matmul, tile, is_direct, gpu);
            piece.work = Some(tile.work(&problem, product.splits, epilogue));
            piece.choice =
                Some(Choice { key: key(matmul, epilogue), splits: product.splits, tile });
            piece
        }
    };
    let Problem { m, n, k, .. } = problem;
    piece.name += &format!("_{m}x{n}x{k}");
    if product.splits > 1 {
        piece.name += &format!("_in{}", product.splits);
    }
    piece
}

fn portable(mut out: Writer, matmul: &Matmul, tile: PortableTile) -> Piece {
    /// What every GPU of the tier lets a block have.
    const SHARED_BYTES: i64 = 99 << 10;
    let product = &matmul.product;
    let size = product.dtype.size() as i64;
    let (depth, mut stage_bytes) = (tile.depth_bytes / size, 0);
    for (side, (name, rows)) in Operand::pair(matmul).iter().zip([("a", tile.m), ("b", tile.n)]) {
        let first = format!("b{} + {}", side.strided.buffer, out.size(side.strided.offset));
        let first = if name == "b" && matmul.unpacks() { "nullptr".into() } else { first };
        out.function(format!("const Element* {name}(Index batch)"), first);
        out.function(format!("Index {name}_pitch()"), out.size(side.pitch));
        stage_bytes +=
            if side.is_k_major { rows * (depth * size + 16) } else { depth * (rows + 8) * size };
    }
    if let Some(twin) = &matmul.twin {
        let first = format!("b{} + {}", twin.buffer, out.size(twin.offset));
        out.function("const Element* twin()", first);
    }
    let steps = product.k.div_ceil(depth * product.splits).typical();
    let stages = (SHARED_BYTES / stage_bytes).min(tile.stages).min(steps + 1).max(2);
    let [warps_m, warps_n, warps_k] = tile.warps;
    out.constants(&[("TILE_M", tile.m), ("TILE_N", tile.n), ("TILE_K", depth), ("STAGES", stages)]);
    out.constants(&[
        ("WARPS_M", warps_m),
        ("WARPS_N", warps_n),
        ("WARPS_K", warps_k),
        ("TF32", product.tf32.into()),
    ]);
    out.line("template <class Begin>");
    out.function(
        "void run(int block, Begin begin)",
        "prefetch_weights(block), begin(), matmul(*this, block)",
    );
    let across = product.n.div_ceil(tile.n / matmul.accumulators());
    let blocks = product.batch * product.splits * product.m.div_ceil(tile.m) * across;
    // Threads beyond a small tile's rows read past it, and drop what they read.
    let result_bytes = 4 * (warps_k * tile.m + 64) * (tile.n + 8);
    let geometry = Geometry {
        shared_bytes: (stages * stage_bytes).max(result_bytes.min(SHARED_BYTES)),
        is_sociable: blocks.typical() <= 2 * PROCESSORS,
        starts_early: true,
        resident: if product.dtype == DType::F32 && tile.m > 64 { 1 } else { 2 },
        ..Geometry::light(blocks)
    };
    out.finish(Family::Matmul, geometry)
}
