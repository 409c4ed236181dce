//! A row kernel that streams a matrix past a vector.
//!
//! A team takes several rows. It starts loading them before the kernel ahead of it has ended,
//! computes what all rows share (a norm of the vector, say) once, and reduces them together. Then
//! one thread for each row does what follows.

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId};
use tensorweld_ir::{DType, Expr, ReduceOp, Var};

use crate::body::{Body, choose_lanes};
use crate::piece::{Family, Geometry, Piece, THREADS};
use crate::row::{Reductions, accumulate, reductions_by_stage};
use crate::target::{Gpu, PROCESSORS};

/// For each value, whether all rows share it.
fn shared_by_rows(kernel: &Kernel) -> Vec<bool> {
    let mut shared: Vec<bool> = Vec::new();
    for value in &kernel.body {
        let names_row = value.op.expressions().iter().any(|e| e.uses(Var::Row));
        shared.push(!names_row && value.op.operands().iter().all(|&id| shared[id as usize]));
    }
    shared
}

/// A reduction's operation and type, and then its value and its operand.
pub type Reduction = ((ReduceOp, DType), (ValueId, ValueId));

/// The stages of the reductions that `is_shared`, and all the others.
pub fn split_reductions(
    kernel: &Kernel,
    is_shared: &dyn Fn(ValueId) -> bool,
) -> (Vec<Reductions>, Vec<Reduction>) {
    let (mut prologue, mut sums) = (Vec::new(), Vec::new());
    for mut stage in reductions_by_stage(kernel) {
        for (&kind, members) in &mut stage {
            sums.extend(members.extract_if(.., |(id, _)| !is_shared(*id)).map(|sum| (kind, sum)));
        }
        stage.retain(|_, members| !members.is_empty());
        prologue.extend((!stage.is_empty()).then_some(stage));
    }
    (prologue, sums)
}

/// The piece, if the kernel only sums each row once, and its rows are state that holds still.
pub fn piece(kernel: &Kernel, gpu: Gpu) -> Option<Piece> {
    let shared = shared_by_rows(kernel);
    let (prologue, sums) = split_reductions(kernel, &|id| shared[id as usize]);
    let operands: Vec<ValueId> = sums.iter().map(|&(_, (_, operand))| operand).collect();
    let terms = kernel.needed_for(operands.iter().copied(), &shared);
    let is_plain = kernel.stores.iter().all(|store| matches!(store, Store::Row { .. }))
        && sums.iter().all(|&(kind, _)| kind == (ReduceOp::Sum, DType::F32))
        && terms.iter().all(|&id| {
            !matches!(kernel.body[id as usize].op, Scalar::RowReduce(..) | Scalar::Shifted(..))
        });

    let mut body = Body::new(kernel, choose_lanes(kernel, 1), Var::Col);
    // The matrices, and what else of state their terms load, such as scales.
    let matrices = body.steady_loads(&terms).into_iter().filter(|&id| !shared[id as usize]);
    let matrices: Vec<ValueId> = matrices.collect();
    let (lanes, groups) = (body.lanes, kernel.cols.div_ceil(body.lanes).most().max(1));
    let most_items = gpu.tuning.constant("matvec_items", 2);
    let size = (0..4)
        .map(|doubling| 32 << doubling)
        .find(|size| size * most_items >= groups)
        .unwrap_or(THREADS);
    let items = (groups + size - 1) / size;
    let row_registers: i64 = matrices.iter().map(|&id| registers(&body, id, items)).sum();
    let streams = matrices.iter().any(|&id| body.by_col[id as usize]);
    if !is_plain || !streams || items * lanes > 64 || row_registers > 128 {
        return None;
    }
    let teams = THREADS / size;
    let enough =
        kernel.rows.typical() / (teams * PROCESSORS * gpu.tuning.constant("matvec_blocks", 1));
    let each = (gpu.tuning.constant("matvec_registers", 64) / row_registers)
        .min(enough)
        .clamp(1, gpu.tuning.constant("matvec_rows", 16));

    let rows = body.out.size(kernel.rows);
    body.out.constants(&[("LANES", lanes), ("ITEMS", items), ("SIZE", size), ("ROWS", each)]);
    body.out.line(format!("using Threads = Team<{THREADS}, SIZE, false>;"));
    body.out.open("template <class Begin> TW_INLINE void run(int block, Begin begin) const");
    body.out.line("const Index first = ((Index)block * Threads::ROWS + Threads::row()) * ROWS;");
    body.item = format!(
        "const Index group = i * SIZE + Threads::rank(); const int count = {};",
        body.count()
    );
    let each_row = |body: &mut Body| {
        body.out.open("EACH(r, ROWS)");
        body.out.line(format!("const Index row = first + r; const bool has_row = row < {rows};"));
        matrices.iter().for_each(|id| body.out.line(format!("auto& p{id} = matrix{id}[r];")));
    };
    for &id in &matrices {
        body.declare_pack_as(&format!("matrix{id}[ROWS]"), id);
        body.scope.declared.insert(id);
    }
    each_row(&mut body);
    body.fetch(&matrices, false);
    body.out.close();
    body.out.line("begin();");

    body.read_fault();
    body.out.line("const Index row = first + Threads::rank();");
    body.out.line(format!("const bool has_row = Threads::rank() < ROWS && row < {rows};"));
    let results: Vec<ValueId> = kernel.stores.iter().flat_map(Store::operands).collect();
    let mut early = body.needed(&results);
    early.retain(|&id| {
        matches!(body.op(id), Scalar::Load { .. })
            && (shared[id as usize] || !body.by_col[id as usize])
    });
    early.retain(|id| !matrices.contains(id));
    body.fetch(&early, false);
    for stage in &prologue {
        crate::row::reduce(&mut body, stage, |body, roots, then| body.for_items(roots, true, then));
    }
    let inputs = terms.iter().flat_map(|&id| body.op(id).operands());
    body.compute(&inputs.filter(|&id| shared[id as usize]).collect::<Vec<_>>());

    body.out.line(format!("float sums[ROWS * {}] = {{}};", sums.len()));
    let outside = body.scope.clone();
    terms.iter().filter(|id| !matrices.contains(id)).for_each(|&id| body.scope.forget(id));
    each_row(&mut body);
    body.for_items(&operands, true, |body| {
        for (number, &operand) in operands.iter().enumerate() {
            accumulate(body, ReduceOp::Sum, &format!("sums[{number} * ROWS + r]"), operand);
        }
    });
    body.out.close();
    body.scope = outside;
    matrices.iter().for_each(|&id| body.scope.forget(id));
    body.out.line("Threads::reduce<Sum>(sums);");
    for (number, &(_, (id, _))) in sums.iter().enumerate() {
        body.define(id, &format!("pick<ROWS>(sums + {number} * ROWS, Threads::rank())"));
    }
    body.compute(&results);
    body.store_rows("true");
    body.out.close();

    let widest =
        prologue.iter().flatten().map(|(_, members)| 2 * members.len() as i64).max().unwrap_or(0);
    let shared_bytes = 4 * THREADS * widest.max(each * sums.len() as i64) * i64::from(size > 32);
    let resident = if each * row_registers + items * lanes > 100 { 1 } else { 2 };
    let blocks: Expr = kernel.rows.div_ceil(teams * each);
    Some(finish(body, Geometry { shared_bytes, resident, ..Geometry::light(blocks) }))
}

/// How many registers a load takes for one row.
pub fn registers(body: &Body, id: ValueId, items: i64) -> i64 {
    let lanes = if body.by_lane[id as usize] { body.lanes } else { 1 };
    let items = if body.by_item[id as usize] { items } else { 1 };
    items * ((lanes * body.dtype(id).size() as i64 + 3) / 4)
}

pub fn finish(body: Body, geometry: Geometry) -> Piece {
    let mut piece = body.out.finish(Family::Light, Geometry { starts_early: true, ..geometry });
    piece.name = piece.name.replacen("row", "matvec", 1);
    piece
}
