//! Chooses the kernels of the sparse operations, and specialises `sparse.cuh`.

use tensorweld_ir::Expr;
use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::{Kernel, SparseCall, SparseShape};

use crate::piece::{Piece, THREADS};
use crate::rowwise::{begin, finish};
use crate::sort::Sort;

/// A row kernel finds up to this many largest keys of a short row, beside its other work.
const MOST_PEELED: i64 = 8;
const LONGEST_PEELED: i64 = 1024;
/// The indices that a block tallies, and the most slots that it keeps in shared memory.
const TALLY_CHUNK: i64 = 2048;
const MOST_SHARED_SLOTS: i64 = 2048;
/// `Threshold::Shared`.
const THRESHOLD_BYTES: i64 = 80 + 4 * 2 * 256 * 8;

/// The words of scratch space that the operation needs, if it is to have a kernel.
pub fn scratch_words(shape: SparseShape) -> Option<Expr> {
    let is_peeled = shape.count.as_const().is_some_and(|count| count <= MOST_PEELED)
        && shape.length.upper_bound() <= LONGEST_PEELED;
    match shape.op {
        Sparse::Overwrite => None,
        Sparse::Sort { descending: true, .. } if is_peeled => None,
        Sparse::Sort { .. } => Some(Sort::new(shape).scratch_words()),
        Sparse::Threshold { .. } => Some(
            threshold_chunks(shape)
                .map_or(Expr::ZERO, |(_, chunks)| shape.rows * (chunks * 256 + 2) * 4),
        ),
        Sparse::Search { .. } | Sparse::Count | Sparse::Last => Some(Expr::ZERO),
    }
}

pub fn pieces(kernel: &Kernel, call: &SparseCall) -> Vec<Piece> {
    let SparseShape { op, rows, count, .. } = call.shape;
    match op {
        Sparse::Sort { .. } => Sort::new(call.shape).pieces(kernel, call),
        Sparse::Search { right } => {
            let mut members = begin(kernel, call);
            members.constants(&[("RIGHT", right.into())]);
            vec![finish(members, "search", (rows * count).div_ceil(THREADS), 0)]
        }
        Sparse::Threshold { by_mass } => threshold(kernel, call, by_mass),
        Sparse::Count | Sparse::Last => tally(kernel, call),
        Sparse::Overwrite => unreachable!("a GPU does not offer it"),
    }
}

/// The length of the chunks that blocks take of a long row, and how many there are.
fn threshold_chunks(SparseShape { length, .. }: SparseShape) -> Option<(i64, Expr)> {
    /// A block's 32-bit sums of weights have room for no more.
    const LONGEST: i64 = 1 << 16;
    const SHORTEST: i64 = 1 << 13;
    let chunk = (length.upper_bound() / 64 / THREADS * THREADS).clamp(SHORTEST, LONGEST);
    (length.upper_bound() > chunk).then(|| (chunk, length.div_ceil(chunk).greatest(Expr::ONE)))
}

fn threshold(kernel: &Kernel, call: &SparseCall, by_mass: bool) -> Vec<Piece> {
    let members = || {
        let mut members = begin(kernel, call);
        members.constants(&[("BY_MASS", by_mass.into())]);
        members
    };
    let rows = call.shape.rows;
    let Some((chunk, chunks)) = threshold_chunks(call.shape) else {
        return vec![finish(members(), "threshold_in_block", rows, THRESHOLD_BYTES)];
    };
    let piece = |round: i64| {
        let mut members = members();
        members.constants(&[("ROUND", round), ("CHUNK", chunk)]);
        members.function("int chunks()", chunks);
        let blocks = if round < 4 { rows * chunks } else { rows };
        finish(members, "threshold_round", blocks, THRESHOLD_BYTES)
    };
    (0..=4).map(piece).collect()
}

fn tally(kernel: &Kernel, call: &SparseCall) -> Vec<Piece> {
    let SparseShape { op, rows, length, count, .. } = call.shape;
    let in_shared = count.upper_bound() <= MOST_SHARED_SLOTS;
    let is_whole = in_shared && length.upper_bound() <= TALLY_CHUNK;
    let mut members = begin(kernel, call);
    members.constants(&[
        ("COUNTS", (op == Sparse::Count).into()),
        ("CHUNK", TALLY_CHUNK),
        ("IN_SHARED", in_shared.into()),
        ("IS_WHOLE", is_whole.into()),
    ]);
    let blocks = if is_whole { rows } else { rows * length.div_ceil(TALLY_CHUNK) };
    let tally =
        finish(members, "tally", blocks, if in_shared { 4 * count.upper_bound() } else { 0 });
    let clear =
        || finish(begin(kernel, call), "clear_tallies", (rows * count).div_ceil(THREADS), 0);
    (!is_whole).then(clear).into_iter().chain([tally]).collect()
}
