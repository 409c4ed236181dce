//! Specialises `matmul.cuh` and `matmul_hopper.cuh`.

use tensorweld_ir::kernel::{Gathered, Kernel, Matmul, Scalar, Store, Strided};
use tensorweld_ir::plan::TensorMap;
use tensorweld_ir::{DType, Expr, Var};

use crate::body::conjunction;
use crate::piece::{Family, Geometry, Piece, Writer};
use crate::scalar::stored_type;
use crate::target::{Gpu, PROCESSORS};
use crate::tiles::{self, Epilogue, HopperTile, PortableTile, Problem, Tile};
use crate::{Choice, Key, epilogue, table};

/// One side of a product, as `rows` by `k`.
struct Operand<'k> {
    strided: &'k Strided,
    rows: Expr,
    is_k_major: bool,
    pitch: Expr,
}

impl Operand<'_> {
    fn pair(matmul: &Matmul) -> [Operand<'_>; 2] {
        [(&matmul.a, matmul.product.m, 1), (&matmul.b, matmul.product.n, 0)].map(
            |(strided, rows, k_axis)| {
                let is_k_major = strided.strides[k_axis] == Expr::ONE;
                let pitch = strided.strides[if is_k_major { 1 - k_axis } else { k_axis }];
                Operand { strided, rows, is_k_major, pitch }
            },
        )
    }

    /// The first matrix's offset and the distance to the next, if that is always the same.
    fn batch_stride(&self, batch: Expr) -> Option<(Expr, Expr)> {
        let [first, second] = [0, 1].map(|b| self.strided.offset.with(Var::Batch, b.into()));
        let stride = second - first;
        let is_even = first + stride * Expr::var(Var::Batch, batch) == self.strided.offset;
        (is_even && stride.is_non_negative()).then_some((first, stride))
    }
}

fn key(matmul: &Matmul, epilogue: Epilogue) -> Key {
    let Problem { batch, m, n, k, .. } = Problem::of(&matmul.product);
    let k_major = Operand::pair(matmul).map(|side| side.is_k_major);
    Key { sizes: [batch, m, n, k], k_major, epilogue: epilogue.class() }
}

fn tile(matmul: &Matmul, epilogue: Epilogue, gpu: Gpu) -> Tile {
    let product = &matmul.product;
    let is_mappable =
        Operand::pair(matmul).iter().all(|side| side.batch_stride(product.batch).is_some());
    let mut hopper = if is_mappable { tiles::hopper_tiles(product, gpu) } else { Vec::new() };
    hopper.retain(|tile| matmul.gathered.is_none() || tile.can_gather());
    hopper.retain(|tile| !epilogue.looks_up || tile.is_roomy());
    match table::find(|known| known.key == key(matmul, epilogue) && known.splits == product.splits)
    {
        Some(known) if hopper.len() > 1 && hopper.contains(&known.tile) && gpu.uses_table() => {
            Tile::Hopper(known.tile)
        }
        _ => tiles::choose(&Problem::of(product), product.splits, epilogue, &hopper).1,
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
fn weigh(kernel: &Kernel) -> Epilogue {
    if kernel.stores.iter().any(|store| matches!(store, Store::ColumnSum { .. })) {
        return Epilogue::WITH_SUMS;
    }
    let (by_row, by_col) = (kernel.varies_with(Var::Row), kernel.varies_with(Var::Col));
    let looks_up = kernel.body.iter().any(|value| matches!(value.op, Scalar::Position { .. }));
    let mut epilogue = Epilogue { operations: 0, bytes: 0, has_sums: false, looks_up };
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
    let mut out =
        epilogue::write(kernel, [product.batch, product.m, product.n, product.k], product.splits);
    let [a, b] = Operand::pair(matmul);
    out.line(format!("using Element = {};", stored_type(product.dtype)));
    out.constants(&[("A_K_MAJOR", a.is_k_major.into()), ("B_K_MAJOR", b.is_k_major.into())]);
    out.constants(&[("GATHERS", matmul.gathered.is_some().into())]);
    if let Some(Gathered { offset, guard }) = &matmul.gathered {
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
    for side in [a, b]
        .iter()
        .skip(matmul.gathered.iter().count())
        .filter(|side| kernel.bindings[side.strided.buffer].is_steady && product.batch == Expr::ONE)
    {
        let bytes = if side.is_k_major { side.rows } else { product.k }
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
    let epilogue = weigh(kernel);
    let mut piece = match tile(matmul, epilogue, gpu) {
        Tile::Portable(tile) => portable(out, matmul, tile),
        Tile::Hopper(tile) => {
            let mut piece = hopper(out, matmul, tile, gpu);
            piece.work = Some(tile.work(&Problem::of(product), product.splits, epilogue));
            piece.choice =
                Some(Choice { key: key(matmul, epilogue), splits: product.splits, tile });
            piece
        }
    };
    let Problem { m, n, k, .. } = Problem::of(product);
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
        out.function(format!("const Element* {name}(Index batch)"), first);
        out.function(format!("Index {name}_pitch()"), out.size(side.pitch));
        stage_bytes +=
            if side.is_k_major { rows * (depth * size + 16) } else { depth * (rows + 8) * size };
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
    let blocks =
        product.batch * product.splits * product.m.div_ceil(tile.m) * product.n.div_ceil(tile.n);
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

fn hopper(mut out: Writer, matmul: &Matmul, tile: HopperTile, gpu: Gpu) -> Piece {
    let product = &matmul.product;
    let sides = [
        ("a_map", "A_BATCHED", tile.m, tile.cluster_n),
        ("b_map", "B_BATCHED", tile.n, tile.cluster_m),
    ];
    let gathers = matmul.gathered.is_some();
    for (side, (name, flag, rows, sharers)) in
        Operand::pair(matmul).iter().zip(sides).skip(gathers.into())
    {
        let (first, stride) = side.batch_stride(product.batch).unwrap_or((Expr::ZERO, Expr::ZERO));
        let (sizes, lines) = if side.is_k_major {
            ([product.k, side.rows], rows)
        } else {
            ([side.rows, product.k], 64)
        };
        let batch = if stride == Expr::ZERO { Expr::ONE } else { product.batch };
        out.constants(&[(flag, (stride != Expr::ZERO).into())]);
        // A map cannot be empty, though a run-time size can.
        out.tensor_map(name, side.strided.buffer, |location| TensorMap {
            location,
            offset_bytes: first * 2,
            dtype: product.dtype,
            sizes: [sizes[0], sizes[1], batch].map(|size| size.greatest(Expr::ONE)).into(),
            stride_bytes: [side.pitch, stride]
                .map(|stride| (stride * 2).greatest(16.into()))
                .into(),
            tile: vec![64, (lines / sharers) as u32, 1],
            swizzle_bytes: 128,
        });
    }
    // Where a few rows of tiles fill the GPU, going straight across reads the left operand once.
    let band = if product.n.div_ceil(tile.n).typical() <= 32 { 1 } else { 16 / tile.cluster_m };
    // An operand whose k is not contiguous comes in slabs of 64.
    let b_rows = if Operand::pair(matmul)[1].is_k_major { tile.n } else { (tile.n + 63) / 64 * 64 };
    let (stages, chunk, shared_bytes) = tile.shared_memory(b_rows);
    out.constants(&[("B_ROWS", b_rows)]);
    out.constants(&[("TILE_M", tile.m), ("TILE_N", tile.n), ("STAGES", stages), ("CHUNK", chunk)]);
    out.constants(&[
        ("TEAMS", tile.teams),
        ("TEAM_GROUPS", tile.team_groups),
        ("BAND", gpu.tuning.constant("band", band)),
    ]);
    out.constants(&[("CLUSTER_M", tile.cluster_m), ("CLUSTER_N", tile.cluster_n)]);
    let spare = (tile.registers(gathers) - tile.m * tile.n / (128 * tile.team_groups) - 36) / 2;
    out.constants(&[
        ("REGISTERS", tile.registers(gathers)),
        ("SPARE_REGISTERS", gpu.tuning.constant("spare_registers", spare)),
    ]);
    out.line("template <class Begin>");
    out.function(
        "void run(int block, Begin begin)",
        "HopperMatmul<Self>::run(*this, block, begin)",
    );
    let cluster = tile.cluster_m * tile.cluster_n;
    let down = product.m.div_ceil(tile.m * tile.cluster_m);
    let clusters =
        product.batch * product.splits * down * product.n.div_ceil(tile.n * tile.cluster_n);
    let geometry = Geometry {
        blocks: clusters.least((PROCESSORS / cluster).into()) * cluster,
        threads: 128 * (tile.teams * tile.team_groups + 1),
        shared_bytes,
        cluster,
        resident: 1,
        is_sociable: tile.is_sociable(),
        starts_early: true,
    };
    let mut piece = out.finish(Family::HopperMatmul, geometry);
    piece.products.push((product.dtype, tile.n, false));
    piece
}
