//! The skeletons of sorts, searches, thresholds and tallies.

use tensorweld_ir::Expr;
use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::{Kernel, SparseCall, SparseShape};
use tensorweld_ir::loops::{Block, Term, Type};

use crate::draft::{Draft, given};
use crate::memory::{WORD, load};
use crate::print::{LONG, suffix};
use crate::target::power_of_two;

const THREADS: i64 = 256;
/// A sort's first pass orders stretches of this many keys, and each later one merges pairs of them.
const FIRST_STRETCH: i64 = 64;

pub fn scratch_words(shape: SparseShape) -> Option<Expr> {
    match shape.op {
        Sparse::Sort { .. } if merges(shape.length) > 0 => Some(shape.rows * shape.length * 2),
        Sparse::Overwrite => None,
        _ => Some(Expr::ZERO),
    }
}

fn merges(length: Expr) -> i64 {
    let stretches = (length.upper_bound() - 1) / FIRST_STRETCH + 1;
    power_of_two(stretches, 1 << 25).ilog2().into()
}

pub fn draft<'k>(kernel: &'k Kernel, call: &SparseCall) -> Draft<'k> {
    let SparseShape { op, rows, length, count, .. } = call.shape;
    let each = |items: Expr| Draft::sharing(kernel, THREADS, rows * items, THREADS);
    let (mut draft, function, passes) = match op {
        Sparse::Sort { .. } => (each(length), "sort", 1 + merges(length)),
        Sparse::Search { .. } => (each(count), "search", 1),
        Sparse::Threshold { .. } => (
            Draft::new(kernel, power_of_two(length.at_bounds() / 4, THREADS), rows),
            "threshold",
            1,
        ),
        _ => (each(length.greatest(count)), "tally", 2),
    };
    draft.passes = passes;
    for (name, size) in [("row_count", rows), ("row_length", length), ("result_length", count)] {
        draft.size(name, size);
    }
    let constants = [("LAST_PASS", passes - 1), ("FIRST_STRETCH", FIRST_STRETCH)];
    for (name, value) in constants.into_iter().chain([("TEAM", draft.threads), ("TEAM_STRIDE", 1)])
    {
        draft.constant(name, value);
    }
    draft.constant("DESCENDS", matches!(op, Sparse::Sort { descending: true, .. }));
    draft.constant("COUNTS_EQUALS", op == Sparse::Search { right: true });
    draft.constant("COUNTS", op == Sparse::Count);
    draft.constant("BY_MASS", op == Sparse::Threshold { by_mass: true });

    let (result, i) = (call.result, given("i"));
    for (name, &binding) in ["first", "second"].into_iter().zip(&call.operands) {
        let element = load(kernel, binding, i.clone());
        let ordered = format!("ordered_{}", suffix(element.ty));
        let key = Term::call(ordered, [element.clone()], LONG);
        draft.formula(format_args!("{name}_key(i: i32)"), key);
        draft.formula(format_args!("{name}_at(i: i32)"), element);
    }
    let is_float = kernel.bindings[result].dtype.is_float();
    draft.putter("put_result", Some(result), if is_float { Type::F32 } else { Type::Index });
    draft.putter("put_scratch", call.scratch, WORD);
    let tally = if op == Sparse::Count { "count_in" } else { "raise_in" };
    let body = Block::of(|body| body.call(format!("{tally}{result}"), [i.clone(), given("x")]));
    draft.function("add_to_result(i: i32, x: i32)", &body, None);
    draft.formula(
        "scratch_at(i: i32)",
        call.scratch.map_or(i.clone(), |own| load(kernel, own, i.clone())),
    );
    draft.running(&[include_str!("wgsl/sparse.wgsl")], function)
}
