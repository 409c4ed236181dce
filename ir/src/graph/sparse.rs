//! Operations on whole rows, in which the data decides where each element goes.

use serde::Serialize;

/// The operands and the one result are matrices with the same number of rows, each of which is a
/// problem of its own. A row has fewer than 2^31 elements. Keys are f32, i32 or i64, and NaN counts
/// as the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Sparse {
    /// The positions, as i32 or i64, of the first keys in a stable sort.
    Sort {
        descending: bool,
        /// Legalizing finds this, of integer keys that lie in `0..1 << bits`.
        bits: Option<u32>,
    },
    /// For each key of the second operand, the i32 number of those in the first, which ascend, that
    /// are below it. With `right`, equal ones count too.
    Search { right: bool },
    /// The largest f32 key for which those that are no smaller number as many as the second operand,
    /// a column, says; or failing that the smallest. With `by_mass` the keys are at most zero, each
    /// weighs its exponential, and the second operand is a share of the whole weight.
    Threshold { by_mass: bool },
    /// For each column of the i32 result, how many of the i64 indices name it.
    Count,
    /// For each column of the i32 result, one more than the position of the last i64 index that
    /// names it, or zero.
    Last,
    /// The third operand, with each element of the second written in turn to the column that the
    /// first, of i64 indices, names. Those that name none are dropped.
    Overwrite,
}

impl Sparse {
    pub fn name(self) -> &'static str {
        match self {
            Sparse::Sort { .. } => "sort",
            Sparse::Search { .. } => "search",
            Sparse::Threshold { .. } => "threshold",
            Sparse::Count => "count",
            Sparse::Last => "last_writer",
            Sparse::Overwrite => "overwrite",
        }
    }

    pub fn operands(self) -> usize {
        match self {
            Sparse::Sort { .. } | Sparse::Count | Sparse::Last => 1,
            Sparse::Search { .. } | Sparse::Threshold { .. } => 2,
            Sparse::Overwrite => 3,
        }
    }
}
