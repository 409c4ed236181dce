//! A row kernel that streams a 16-bit matrix past two to eight vectors, on tensor cores.
//!
//! The kernel's row `v * n + j` is vector `v` with the matrix's row `j`. Each thread loads runs of
//! one vector and of one matrix row, which are already what `mma` takes from it: the order of k
//! does not matter so long as both sides have the same. As in a [matvec](crate::matvec), the
//! matrix starts loading early and the vectors' norms are worked out on the way.

use tensorweld_ir::kernel::{Kernel, Product, Scalar, Store, ValueId};
use tensorweld_ir::{BinaryOp, DType, Expr, ReduceOp, Var};

use crate::body::Body;
use crate::matvec::{finish, registers, split_reductions};
use crate::piece::{Geometry, Piece, THREADS};
use crate::row::{self, Reductions};
use crate::scalar::stored_type;
use crate::target::{Gpu, PROCESSORS};
use crate::tiles::count_of;

pub const MOST_VECTORS: i64 = 8;
const LANES: i64 = 8;
/// The threads that share a vector, or a row of the matrix.
const TEAM: i64 = THREADS / MOST_VECTORS;

/// Whether such a product is better streamed than tiled.
pub fn takes(product: &Product) -> bool {
    let is_long = |size: Expr| size.as_const().is_some_and(|size| size >= 64);
    product.dtype.size() == 2
        && product.m.most() <= MOST_VECTORS
        && is_long(product.n)
        && is_long(product.k)
        && product.k.is_multiple_of(LANES)
}

/// A reduction of the products of two 16-bit values.
struct Sum {
    id: ValueId,
    vector: ValueId,
    matrix: ValueId,
}

/// A kernel as vectors and a matrix.
struct Factored {
    vectors: Expr,
    matrix_rows: i64,
    prologue: Vec<Reductions>,
    sums: Vec<Sum>,
}

impl Factored {
    fn of(kernel: &Kernel, count: i64) -> Option<Factored> {
        let matrix_rows = Expr::from(kernel.rows.most()).exact_div(count)?.as_const()?;
        let vectors =
            kernel.rows.exact_div(matrix_rows.max(1)).filter(|own| own.most() <= MOST_VECTORS)?;
        let axes = [Var::Probe(0), Var::Probe(1)];
        let row =
            Expr::var(axes[0], vectors) * matrix_rows + Expr::var(axes[1], matrix_rows.into());
        let [by_vector, by_matrix] = axes.map(|axis| {
            let mut varies: Vec<bool> = Vec::new();
            for value in &kernel.body {
                let names = value.op.expressions().iter().any(|e| e.with(Var::Row, row).uses(axis));
                varies.push(names || value.op.operands().iter().any(|&id| varies[id as usize]));
            }
            varies
        });
        let (prologue, reductions) = split_reductions(kernel, &|id| !by_matrix[id as usize]);
        let value = |id: ValueId| &kernel.body[id as usize];
        let narrow = |id: ValueId| match value(id).op {
            Scalar::Cast(own) if value(own).dtype.is_float() && value(own).dtype.size() == 2 => {
                Some(own)
            }
            _ => None,
        };
        let sum = |(kind, (id, operand))| {
            let Scalar::Binary(BinaryOp::Mul, a, b) = value(operand).op else { return None };
            let (matrix, vector) = if by_matrix[a as usize] { (a, b) } else { (b, a) };
            let (matrix, vector) = (narrow(matrix)?, narrow(vector)?);
            (kind == (ReduceOp::Sum, DType::F32)
                && value(matrix).dtype == value(vector).dtype
                && (by_vector[vector as usize] && !by_matrix[vector as usize])
                && (kernel.stages()[matrix as usize] == 0 && !by_vector[matrix as usize]))
                .then_some(Sum { id, vector, matrix })
        };
        let sums: Vec<Sum> = reductions.into_iter().map(sum).collect::<Option<_>>()?;

        // What follows the sums is done by other threads than the prologue was.
        let mut is_sum = vec![false; kernel.body.len()];
        sums.iter().for_each(|sum| is_sum[sum.id as usize] = true);
        let after = kernel.needed_for(kernel.stores.iter().flat_map(Store::operands), &is_sum);
        let is_plain = after.iter().all(|&id| !matches!(value(id).op, Scalar::RowReduce(..)))
            && kernel.stores.iter().all(|store| matches!(store, Store::Row { .. }));
        let is_uniform =
            sums.iter().all(|sum| value(sum.matrix).dtype == value(sums[0].matrix).dtype);
        (is_plain && is_uniform && (1..=4).contains(&sums.len())).then_some(Factored {
            vectors,
            matrix_rows,
            prologue,
            sums,
        })
    }
}

/// The piece, if the kernel has this form.
pub fn piece(kernel: &Kernel, gpu: Gpu) -> Option<Piece> {
    let groups = kernel.cols.exact_div(LANES)?.as_const().filter(|&groups| groups > 0)?;
    let Factored { vectors, matrix_rows, prologue, sums } =
        (2..=MOST_VECTORS).find_map(|count| Factored::of(kernel, count))?;
    let mut body = Body::new(kernel, LANES, Var::Col);
    let matrices: Vec<ValueId> = sums.iter().map(|sum| sum.matrix).collect();
    let streams = body.steady_loads(&matrices);

    // One walk saves loading the vectors twice; of several, short ones let two blocks be resident.
    let most_items = gpu.tuning.constant("batched_items", if groups <= 6 * TEAM { 6 } else { 4 });
    let walks = count_of(groups, TEAM * most_items);
    let items = count_of(groups, TEAM * walks);
    let registers = streams.iter().map(|&id| registers(&body, id, items)).sum::<i64>().max(1);
    let enough = matrix_rows / (8 * PROCESSORS * gpu.tuning.constant("batched_blocks", 1));
    let each = (gpu.tuning.constant("batched_registers", 48) / registers).min(enough).clamp(1, 4);
    body.out.constants(&[("LANES", LANES), ("ITEMS", items), ("ROWS", each), ("N", matrix_rows)]);
    body.out.line(format!("using Threads = FragmentTeam<{THREADS}>;"));
    body.out.open("template <class Begin> TW_INLINE void run(int block, Begin begin) const");
    body.out.line("const Index first = (Index)block * ROWS * 8, base = 0;");
    body.item = format!(
        "const Index group = base + i * {TEAM} + Threads::rank(); const int count = {};",
        body.count()
    );
    let fresh = body.scope.clone();
    let each_matrix_row = |body: &mut Body| {
        body.out.open("EACH(r, ROWS)");
        body.out.line(
            "const Index row = first + r * 8 + Threads::row(); const bool has_row = row < N;",
        );
        streams.iter().for_each(|id| body.out.line(format!("auto& p{id} = matrix{id}[r];")));
    };
    let load_matrices = |body: &mut Body| {
        body.scope = fresh.clone();
        body.scope.declared.extend(&streams);
        each_matrix_row(body);
        body.fetch(&streams, false);
        body.out.close();
        std::mem::replace(&mut body.scope, fresh.clone())
    };
    for &id in &streams {
        body.declare_pack_as(&format!("matrix{id}[ROWS]"), id);
    }
    let loaded = load_matrices(&mut body);
    body.out.line("begin();");

    body.read_fault();
    let vectors = body.out.size(vectors);
    body.out.line(
        "const int own_vector = threadIdx.x / (8 * ROWS), own_row = threadIdx.x % (8 * ROWS);",
    );
    body.out.line("const Index row = own_vector * N + first + own_row;");
    body.out.line(format!("const bool has_row = own_vector < {vectors} && first + own_row < N;"));
    let results: Vec<ValueId> = kernel.stores.iter().flat_map(Store::operands).collect();
    let mut early = body.needed(&results);
    early.retain(|&id| matches!(body.op(id), Scalar::Load { .. }) && !body.by_col[id as usize]);
    body.fetch(&early, false);
    body.out.line(format!("float sums[{}][ROWS][4] = {{}};", sums.len()));
    let outside = std::mem::replace(&mut body.scope, fresh.clone());

    body.out.open("");
    body.out.line(format!(
        "const Index row = Threads::row() * N; const bool has_row = Threads::row() < {vectors};"
    ));
    // A row too long for registers is walked once for each stage.
    let walk = |body: &mut Body, write: &dyn Fn(&mut Body)| {
        if walks == 1 {
            return write(body);
        }
        let before = body.scope.clone();
        body.out.open(format!(
            "_Pragma(\"unroll 1\") for (Index base = 0; base < {groups}; base += ITEMS * {TEAM})"
        ));
        write(body);
        body.out.close();
        body.scope = before;
    };
    let operands: Vec<ValueId> = sums.iter().map(|sum| sum.vector).collect();
    if walks == 1 {
        body.fetch(&operands, true);
    }
    for stage in &prologue {
        row::reduce(&mut body, stage, |body, roots, then| {
            walk(body, &|body| {
                body.fetch(roots, false);
                body.for_items(roots, true, then);
            })
        });
    }
    walk(&mut body, &|body| {
        if walks > 1 {
            let known = body.scope.clone();
            body.out.open("if (base > 0)");
            load_matrices(body);
            body.out.close();
            body.scope = known;
        }
        body.fetch(&operands, true);
        let element = stored_type(body.dtype(operands[0]));
        body.out.line(format!("Pack<{element}, LANES> vectors[{}][ITEMS];", sums.len()));
        body.for_items(&operands, true, |body| {
            for (number, &id) in operands.iter().enumerate() {
                fragment(body, &format!("vectors[{number}][i]"), id);
            }
        });
        body.scope = loaded.clone();
        each_matrix_row(body);
        body.for_items(&matrices, true, |body| {
            for (number, &id) in matrices.iter().enumerate() {
                body.out.line(format!("Pack<{element}, LANES> run{number};"));
                fragment(body, &format!("run{number}"), id);
                body.out.line(format!(
                    "Threads::multiply(sums[{number}][r], vectors[{number}][i], run{number});"
                ));
            }
        });
        body.out.close();
    });
    body.out.close();

    body.scope = outside;
    body.out.line("Threads::share(sums);");
    for (number, sum) in sums.iter().enumerate() {
        body.define(sum.id, &format!("Threads::total(sums, {number}, own_vector, own_row)"));
    }
    body.compute(&results);
    body.store_rows("true");
    body.out.close();

    let widest = prologue.iter().flatten().map(|(_, members)| members.len()).max().unwrap_or(0);
    let geometry = Geometry {
        shared_bytes: 8 * THREADS * (each * sums.len() as i64).max(widest as i64),
        resident: if each * registers + 8 * items > 100 { 1 } else { 2 },
        ..Geometry::light(count_of(matrix_rows, 8 * each).into())
    };
    Some(finish(body, geometry))
}

/// Sets the zeroed pack `name` to an item of a 16-bit value, where the item exists.
fn fragment(body: &mut Body, name: &str, id: ValueId) {
    let (element, value) = (stored_type(body.dtype(id)), body.name(body.unrounded(id)));
    body.out.line(match body.stream(id).filter(|_| body.by_lane[id as usize]) {
        Some(_) => format!("if (count > 0) {name} = {};", body.pack(id)),
        None => format!(
            "if (count > 0) {{ float lanes[LANES]; EACH(l, LANES) lanes[l] = {value}; \
             {name} = packed<{element}>(lanes); }}"
        ),
    });
}
