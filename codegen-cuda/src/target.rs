//! What the scheduler needs to know about a GPU.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{AttentionShape, Limit, Product, Skeleton};
use tensorweld_ir::schedule::Target;

use crate::{Choice, Tier, Tuning, attention, batched_matvec, matmul, row, scatter, table, tiles};

/// The multiprocessors that work is divided for: an H100's. Any number gives the same bits.
pub const PROCESSORS: i64 = 132;

#[derive(Clone, Copy)]
pub struct Gpu<'t> {
    pub tier: Tier,
    pub tuning: &'t Tuning,
}

impl Gpu<'_> {
    /// The first measured choice that is `wanted`.
    pub fn measured(self, wanted: impl Fn(&Choice) -> bool) -> Option<Choice> {
        let tried = self.tuning.table.iter().copied().find(&wanted);
        tried.or_else(|| table::find(wanted).filter(|_| self.tuning.constant("table", 1) == 1))
    }
}

impl Target for Gpu<'_> {
    fn operand_alignment(&self) -> Option<i64> {
        Some(16)
    }

    fn fuses_attention(&self, shape: &AttentionShape) -> bool {
        let is_flash = shape.dtype.size() == 2 && shape.width % 16 == 0 && shape.width <= 128;
        attention::is_step(shape)
            || (is_flash && !(shape.is_gradient && shape.limit == Limit::Start))
    }

    fn matmul_splits(&self, product: &Product) -> i64 {
        self.tuning.splits.unwrap_or_else(|| tiles::splits(product, *self))
    }

    fn reduction_splits(&self, outputs: i64, length: i64, across: bool) -> i64 {
        // What one block reads in about the time of a launch, and how many blocks there are anyway.
        let (piece, blocks) = if across { (512, outputs / 8) } else { (8192, outputs) };
        if length <= piece || blocks >= PROCESSORS {
            return 1;
        }
        let wanted = if across {
            (length / 256).min(8 * PROCESSORS / blocks.max(1))
        } else {
            (length / 4096).min(16_384)
        };
        // Pieces that need no padding keep the reduction fused with its producer.
        let is_even = |&splits: &i64| length % (splits * if across { 1 } else { 8 }) == 0;
        (wanted..2 * wanted).chain((wanted / 3 + 2..wanted).rev()).find(is_even).unwrap_or(wanted)
    }

    fn scatter_splits(&self, outputs: i64, count: i64) -> i64 {
        let tiles = (outputs / scatter::TILE_ELEMENTS).max(1);
        let wanted = (2 * PROCESSORS / tiles).min(count / 256).max(1);
        1 << wanted.ilog2()
    }

    fn strips(&self, skeleton: &Skeleton, rows: Expr, cols: Expr) -> Option<Expr> {
        match skeleton {
            Skeleton::Row { across: false } => row::strips(rows, cols, *self),
            Skeleton::Matmul(product) => Some(matmul::strips(product, *self)),
            _ => None,
        }
    }

    fn overwrites_operands(&self) -> bool {
        self.tuning.constant("overwrites", 1) == 1
    }

    fn window_rows(&self, cols: Expr) -> i64 {
        if cols.most() <= row::WIDEST_WINDOW { self.tuning.constant("window_rows", 8) } else { 0 }
    }

    fn sliding_strips(&self, rows: Expr, cols: Expr) -> Option<Expr> {
        Some(row::sliding_blocks(rows, cols).typical().max(1).into())
    }

    fn stores_at_positions(&self) -> bool {
        true
    }

    fn shared_vectors(&self) -> i64 {
        self.tuning.constant("shared_vectors", batched_matvec::MOST_VECTORS)
    }

    fn spreads_gradients(&self, shape: &AttentionShape) -> bool {
        let blocks = (shape.batch * shape.kv_heads * shape.keys.div_ceil(64)).typical();
        shape.heads > shape.kv_heads && blocks < 4 * PROCESSORS
    }

    fn gathers_operands(&self) -> bool {
        self.tuning.constant("gathers", 1) == 1
    }

    fn unpacks_operands(&self) -> bool {
        self.tuning.constant("unpacks", 1) == 1
    }

    fn sums_products(&self, whole: &Product) -> bool {
        !tiles::hopper_tiles(whole, *self).is_empty()
            && self.tuning.constant("sums", 1) == 1
            && self.matmul_splits(whole) == 1
    }

    fn pairs_products(&self) -> bool {
        self.tuning.constant("twins", 1) == 1
    }

    fn merged_weight_bytes(&self) -> i64 {
        self.tuning.constant("merged_megabytes", 4) << 20
    }

    fn streams_matrix(&self, product: &Product) -> bool {
        batched_matvec::takes(product) && self.tuning.constant("streams", 1) == 1
    }

    fn operations_per_byte(&self) -> i64 {
        8
    }

    fn launch_bytes(&self) -> i64 {
        4 << 20
    }
}
