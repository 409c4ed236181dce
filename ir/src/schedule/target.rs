//! What the scheduler asks a backend.

use crate::Expr;
use crate::kernel::{AttentionShape, Product, Skeleton};

/// A backend's fusion rules and costs.
pub trait Target {
    /// The bytes to which matmul and attention operands must be aligned, with one unit stride.
    /// `None` takes any strides.
    fn operand_alignment(&self) -> Option<i64>;

    /// Whether there are kernels for this attention; otherwise it is decomposed.
    fn fuses_attention(&self, shape: &AttentionShape) -> bool;

    /// Into how many partial products to divide the inner axis.
    fn matmul_splits(&self, product: &Product) -> i64;

    /// Into how many pieces to divide each of `outputs` reductions of `length` elements.
    /// `across` is as in [`Skeleton::Row`].
    fn reduction_splits(&self, outputs: i64, length: i64, across: bool) -> i64;

    /// Into how many pieces to divide the `count` rows scattered into `outputs` elements.
    fn scatter_splits(&self, outputs: i64, count: i64) -> i64;

    /// How many strips a row or matmul kernel's column sums have, if it can make them. A map
    /// kernel is asked about as the row kernel that it would become.
    fn strips(&self, skeleton: &Skeleton, rows: Expr, cols: Expr) -> Option<Expr>;

    /// Whether a map or row kernel's written binding may be another binding's memory. The kernel
    /// then loads that only where the same point stores, or once for a row, from that row, before
    /// its first reduction.
    fn overwrites_operands(&self) -> bool {
        false
    }

    /// How far apart the rows that one result of a row kernel comes from may be.
    fn window_rows(&self, _cols: Expr) -> i64 {
        0
    }

    /// [`strips`](Self::strips) for a row kernel that uses its window.
    fn sliding_strips(&self, rows: Expr, cols: Expr) -> Option<Expr> {
        self.strips(&Skeleton::Row { across: false }, rows, cols)
    }

    /// Whether a store's offset may name a [`Position`](crate::kernel::Scalar::Position), which
    /// lets a cache be written in place.
    fn stores_at_positions(&self) -> bool {
        false
    }

    /// For how many vectors a row kernel computes what all of a vector's rows share once for
    /// several of them, reductions included.
    fn shared_vectors(&self) -> i64 {
        0
    }

    /// Whether the backward kernel leaves the keys' and values' gradients for each query head, to be
    /// added up over a group afterwards.
    fn spreads_gradients(&self, _shape: &AttentionShape) -> bool {
        false
    }

    /// Whether a product can read a [gathered](crate::kernel::Gathered) operand.
    fn gathers_operands(&self) -> bool {
        false
    }

    /// Whether a product's right operand can be [unpacked](crate::kernel::Matmul::unpacked).
    fn unpacks_operands(&self) -> bool {
        false
    }

    /// Whether a product this large may be made up of [addends](crate::kernel::Addend).
    fn sums_products(&self, _whole: &Product) -> bool {
        false
    }

    /// Whether a product may have a [twin](crate::kernel::Matmul::twin).
    fn pairs_products(&self) -> bool {
        false
    }

    /// The most bytes of sibling weights that are worth a second copy, side by side.
    fn merged_weight_bytes(&self) -> i64 {
        0
    }

    /// Whether a product of a few rows with a matrix of state is better done as a row kernel.
    fn streams_matrix(&self, _product: &Product) -> bool {
        false
    }

    /// How many simple operations take as long as moving one byte.
    fn operations_per_byte(&self) -> i64;

    /// How many bytes could be moved in the time that a launch takes.
    fn launch_bytes(&self) -> i64;
}
