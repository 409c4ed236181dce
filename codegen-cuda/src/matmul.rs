//! Specialises `matmul.cuh`, and what it has in common with `matmul_hopper.cuh`.

use tensorweld_ir::kernel::{Gathered, Kernel, Matmul};
use tensorweld_ir::loops::{Block, Statement, Term, Type};
use tensorweld_ir::{BinaryOp, DType, Expr, Var};

use crate::gpu::Gpu;
use crate::names::{address, binding, by_number, given, skeleton};
use crate::operand::{Operand, has_invariant_rights};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::print::stored_type;
use crate::table::Choice;
use crate::tile::{PortableTile, Problem, Tile};
use crate::{epilogue, persistent, tiling, unpack};

pub fn piece(kernel: &Kernel, matmul: &Matmul, gpu: Gpu) -> Piece {
    let product = &matmul.product;
    let epilogue = epilogue::weigh(kernel, gpu.tuning.constant("direct", 1) == 1);
    let tile = tiling::choose(matmul, epilogue, gpu);
    let is_direct = epilogue.direct_stores > 0 && matches!(tile, Tile::Hopper(_));
    let write = if is_direct { epilogue::write_direct } else { epilogue::write };
    let mut members =
        write(kernel, [product.batch, product.m, product.n, product.k, product.splits.into()]);
    let [a, b] = Operand::pair(matmul);
    members.alias("Element", stored_type(product.dtype));
    members.constants(&[("A_K_MAJOR", a.is_k_major.into()), ("B_K_MAJOR", b.is_k_major.into())]);
    members.constants(&[
        ("GATHERS", matmul.gathered.is_some().into()),
        ("UNPACKS", matmul.unpacked.is_some().into()),
        ("ACCUMULATORS", matmul.accumulators()),
    ]);
    let grouped = matmul.groups.map_or(0, |groups| 1 + groups.grouping as i64);
    members.constants(&[("GROUPED", grouped)]);
    if let Some(groups) = matmul.groups {
        members.function("const i64* groups()", binding(kernel, groups.table));
        members.function("Index matrices()", groups.matrices);
    }
    if let Some(unpacker) = kernel.unpacker() {
        let depth = match tile {
            Tile::Portable(tile) => tile.depth_bytes / product.dtype.size() as i64,
            Tile::Hopper(_) => 64,
        };
        unpack::write(&mut members, &unpacker, product.dtype, !product.k.is_multiple_of(depth));
    }
    if let Some(Gathered { run, offset, guard }) = &matmul.gathered {
        members.constants(&[("A_RUN", *run)]);
        let name = |var| match var {
            Var::Batch => "batch",
            Var::Row => "row",
            _ => "run",
        };
        let index = |e| Term::index(e, &|var| given(name(var)));
        // `&` has no branch.
        let holds = guard
            .iter()
            .map(|&bound| index(bound).is_non_negative())
            .reduce(|all, own| all.binary(BinaryOp::And, own));
        members.function(
            "const Element* a_run(Index batch, Index row, Index run)",
            binding(kernel, matmul.a.buffer).offset(index(*offset)),
        );
        members.function(
            "bool a_holds(Index batch, Index row, Index run)",
            holds.unwrap_or(Term::all([])),
        );
    }
    members.procedure("prefetch_weights(int block)", &[], &prefetch_weights(kernel, matmul, gpu));

    let problem = tiling::problem(matmul, gpu);
    let mut piece = match tile {
        Tile::Portable(tile) => portable(members, kernel, matmul, tile, gpu),
        Tile::Hopper(tile) => Piece {
            work: Some(tile.work(&problem, product.splits, epilogue)),
            ..persistent::piece(members, kernel, matmul, tile, epilogue, gpu)
        },
    };
    piece.choice =
        Some(Choice { key: tiling::key(matmul, epilogue, gpu), splits: product.splits, tile });
    let Problem { m, n, k, .. } = problem;
    piece.name += &tiling::suffix([m, n, k], product.splits);
    piece
}

/// Weights come from memory, not from the kernel before, so L2 can have them by the start.
fn prefetch_weights(kernel: &Kernel, matmul: &Matmul, gpu: Gpu) -> Block {
    let mut block = Block::default();
    if matmul.unpacked.is_some() || matmul.matrices() != [Expr::ONE; 2] {
        return block;
    }
    let sides = Operand::pairs(matmul).into_iter().flatten().skip(matmul.gathered.iter().count());
    for side in sides
        .chain(Operand::paired(matmul))
        .filter(|side| kernel.bindings[side.strided.buffer].is_invariant)
    {
        let bytes = if side.is_k_major { side.rows } else { side.k }
            * side.pitch
            * matmul.product.dtype.size() as i64;
        if bytes.at_bounds() <= gpu.tuning.constant("prefetched_megabytes", 8) << 20 {
            let first = address(kernel, side.strided.buffer, side.strided.offset);
            block.call(
                "prefetch_share",
                [first, bytes.into(), given("block"), Term::call("blocks", [], Type::Index)],
            );
        }
    }
    block
}

fn portable(
    mut members: Members,
    kernel: &Kernel,
    matmul: &Matmul,
    tile: PortableTile,
    gpu: Gpu,
) -> Piece {
    /// What every GPU of the portable tier lets a block have. Two such blocks fit on an H100's
    /// multiprocessor.
    const SHARED_BYTES: i64 = 99 << 10;
    let product = &matmul.product;
    let size = product.dtype.size() as i64;
    let (depth, mut stage_bytes) = (tile.depth_bytes / size, 0);
    for (side, (name, rows)) in Operand::pair(matmul).iter().zip([("a", tile.m), ("b", tile.n)]) {
        let first = match name {
            "b" if matmul.unpacked.is_some() => Term::given("nullptr", Type::Opaque),
            _ => address(kernel, side.strided.buffer, side.strided.offset),
        };
        members.function(format_args!("const Element* {name}(Index batch)"), first);
        members.function(format_args!("Index {name}_pitch()"), side.pitch);
        stage_bytes +=
            if side.is_k_major { rows * (depth * size + 16) } else { depth * (rows + 8) * size };
    }
    let others = matmul.paired.iter().map(|own| address(kernel, own.buffer, own.offset));
    let none = matmul.paired.is_empty().then(|| Term::given("nullptr", Type::Opaque));
    let paired = by_number("number", others.chain(none).collect());
    members.function("const Element* paired(int number)", paired);
    let across = product.n.div_ceil(tile.n / tiling::shares(matmul.accumulators()));
    let blocks = product.batch * product.splits * product.m.div_ceil(tile.m) * across;
    let steps = matmul.whole().k.div_ceil(depth * product.splits).at_bounds();
    let stages = (SHARED_BYTES / stage_bytes).min(tile.stages).min(steps + 1).max(2);
    members.constants(&[("LOADS_EARLY", has_invariant_rights(kernel, matmul).into())]);
    let [warps_m, warps_n, warps_k] = tile.warps;
    members.constants(&[
        ("TILE_M", tile.m),
        ("TILE_N", tile.n),
        ("TILE_K", depth),
        ("STAGES", stages),
    ]);
    members.constants(&[
        ("WARPS_M", warps_m),
        ("WARPS_N", warps_n),
        ("WARPS_K", warps_k),
        ("TF32", product.tf32.into()),
    ]);
    let run = Block::of(|run| {
        run.call("prefetch_weights", [given("block")]);
        run.push(Statement::Call(skeleton("matmul", true)));
    });
    members.template("class Begin").procedure("run(int block, Begin begin)", &[], &run);
    // Threads beyond a small tile's rows read past it, and drop what they read.
    let result_bytes = 4 * (warps_k * tile.m + 64) * (tile.n + 8);
    let geometry = Geometry {
        shared_bytes: (stages * stage_bytes).max(result_bytes.min(SHARED_BYTES)),
        is_sociable: blocks.at_bounds() <= 2 * gpu.processors(),
        starts_early: true,
        resident: if product.dtype == DType::F32 && tile.m > 64 { 1 } else { 2 },
        ..Geometry::light(blocks)
    };
    members.finish(Family::Matmul, geometry)
}
