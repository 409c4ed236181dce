//! Targets with extreme habits, so that small graphs reach every path of the scheduler.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{AttentionShape, Limit, Product, Skeleton};
use tensorweld_ir::schedule::Target;

#[derive(Clone, Copy, Debug)]
pub struct ToyTarget {
    alignment: Option<i64>,
    fuses_attention: bool,
    splits: i64,
    strips: Option<i64>,
    operations_per_byte: i64,
    launch_bytes: i64,
}

pub const TARGETS: [ToyTarget; 4] = [
    // Launches are free and arithmetic is dear, so nearly everything is stored.
    ToyTarget {
        alignment: None,
        fuses_attention: false,
        splits: 1,
        strips: None,
        operations_per_byte: 1,
        launch_bytes: 0,
    },
    // The opposite, with the demands of a GPU.
    ToyTarget {
        alignment: Some(16),
        fuses_attention: true,
        splits: 3,
        strips: Some(2),
        operations_per_byte: 64,
        launch_bytes: 1 << 22,
    },
    ToyTarget {
        alignment: Some(16),
        fuses_attention: true,
        splits: 1,
        strips: Some(1),
        operations_per_byte: 1 << 20,
        launch_bytes: 200,
    },
    ToyTarget {
        alignment: None,
        fuses_attention: true,
        splits: 2,
        strips: Some(3),
        operations_per_byte: 4,
        launch_bytes: 2000,
    },
];

impl ToyTarget {
    fn pieces(&self, length: i64) -> i64 {
        if length > 4 { self.splits } else { 1 }
    }
}

impl Target for ToyTarget {
    fn operand_alignment(&self) -> Option<i64> {
        self.alignment
    }

    fn fuses_attention(&self, shape: &AttentionShape) -> bool {
        let row_bytes = shape.width * shape.dtype.size() as i64;
        self.fuses_attention
            && shape.limit == Limit::None
            && row_bytes % self.alignment.unwrap_or(1) == 0
    }

    fn matmul_splits(&self, product: &Product) -> i64 {
        self.pieces(product.k.at_bounds())
    }

    fn reduction_splits(&self, _: i64, length: i64, _: bool) -> i64 {
        self.pieces(length)
    }

    fn scatter_splits(&self, _: i64, count: i64) -> i64 {
        self.pieces(count)
    }

    fn strips(&self, _: &Skeleton, _: Expr, _: Expr) -> Option<Expr> {
        self.strips.map(Expr::from)
    }

    fn unpacks_operands(&self) -> bool {
        self.fuses_attention
    }

    fn sums_products(&self, _: &Product) -> bool {
        self.splits == 1
    }

    fn pairs_products(&self) -> bool {
        self.alignment.is_some()
    }

    fn streams_matrix(&self, product: &Product) -> bool {
        self.splits == 2 && product.m.at_bounds() <= 4
    }

    fn operations_per_byte(&self) -> i64 {
        self.operations_per_byte
    }

    fn launch_bytes(&self) -> i64 {
        self.launch_bytes
    }
}
