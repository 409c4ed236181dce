//! The matmul skeleton: a workgroup multiplies tiles that it stages in workgroup memory.

use tensorweld_ir::kernel::{Grouping, Kernel, Matmul, Product, Strided};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::draft::{Draft, given};
use crate::memory::load;
use crate::runs::Matrices;

pub const TILES: &str = include_str!("wgsl/tiles.wgsl");

/// The workgroups that give every processor one, and that give it enough to hide their waits. A product
/// that has fewer is split, but into parts no shorter than the second number.
const FILLS: [(i64, i64); 2] = [(128, 128), (512, 512)];
/// The kernel after it adds the parts up one by one.
const MOST_SPLITS: i64 = 64;

#[derive(Clone, Copy)]
pub struct Tile {
    pub rows: i64,
    pub cols: i64,
    pub depth: i64,
    /// A thread has this many blocks of 4 × 4 sums, down and across.
    pub blocks: i64,
}

impl Tile {
    pub const SMALL: Tile = Tile { rows: 32, cols: 32, depth: 32, blocks: 1 };
    const MEDIUM: Tile = Tile { rows: 64, cols: 64, depth: 16, blocks: 1 };
    const LARGE: Tile = Tile { rows: 128, cols: 64, depth: 16, blocks: 2 };

    /// The largest that leaves enough workgroups, and is not mostly empty.
    fn of(product: &Product) -> Tile {
        let suits = |(tile, enough): &(Tile, i64)| {
            let is_full =
                2 * product.m.at_bounds() > tile.rows && 2 * product.n.at_bounds() > tile.cols;
            is_full && tile.count(product).at_bounds().saturating_mul(product.splits) >= *enough
        };
        [(Tile::LARGE, 256), (Tile::MEDIUM, 128)]
            .into_iter()
            .find(suits)
            .map_or(Tile::SMALL, |own| own.0)
    }

    fn count(self, product: &Product) -> Expr {
        product.batch * product.m.div_ceil(self.rows) * product.n.div_ceil(self.cols)
    }

    pub fn draft(self, kernel: &Kernel, groups: Expr) -> Draft<'_> {
        let draft = Draft::new(kernel, self.rows * self.cols / (16 * self.blocks.pow(2)), groups);
        draft.constant("TILE_ROWS", self.rows);
        draft.constant("TILE_COLS", self.cols);
        draft.constant("DEPTH", self.depth);
        draft.constant("BLOCKS", self.blocks);
        draft
    }
}

pub fn splits(product: &Product) -> i64 {
    let tiles = Tile::MEDIUM.count(product).at_bounds().max(1);
    let wanted =
        FILLS.map(|(groups, shortest)| (groups / tiles).min(product.k.at_bounds() / shortest));
    wanted[0].max(wanted[1]).clamp(1, MOST_SPLITS)
}

pub fn draft<'k>(kernel: &'k Kernel, matmul: &Matmul) -> Draft<'k> {
    let product @ Product { batch, m, n, k, splits, .. } = matmul.product;
    let (tile, [lefts, rights]) = (Tile::of(&product), matmul.matrices());
    let mut draft = tile.draft(kernel, tile.count(&product) * splits);
    draft.is_f16 = product.dtype == DType::F16;
    draft.constant("SPLITS", splits);
    for (name, size) in [("batch_count", batch), ("row_count", m), ("col_count", n), ("depth", k)] {
        draft.size(name, size);
    }

    let left_runs_deep = matmul.a.strides[1] == Expr::ONE;
    let shape = if left_runs_deep { [lefts, m, k] } else { [lefts, k, m] };
    let left = match &matmul.gathered {
        Some(runs) => Matrices::loaded(kernel, matmul.a.buffer, shape, |[_, _, col]| {
            let placed = |e: Expr| e.with(Var::Col, col / runs.run);
            (placed(runs.offset) + col % runs.run, runs.guard.iter().copied().map(placed).collect())
        }),
        None => strided(kernel, &matmul.a, shape, left_runs_deep),
    };
    let right_runs_deep = matmul.b.strides[0] == Expr::ONE;
    let shape = if right_runs_deep { [rights, n, k] } else { [rights, k, n] };
    let right = match kernel.unpacker() {
        Some(unpacker) => Matrices::stacked(&unpacker, rights, shape[1]),
        None => strided(kernel, &matmul.b, shape, !right_runs_deep),
    };
    draft.constant("LEFT_RUNS_DEEP", left_runs_deep);
    draft.constant("RIGHT_RUNS_DEEP", right_runs_deep);
    left.reader(&draft, "left_run");
    right.reader(&draft, "right_run");
    Matrices::stacked(kernel, batch * splits, m).writer(&draft, "finish");

    let grouping = matmul.groups.map(|groups| groups.grouping);
    draft.constant("BY_ROWS", grouping == Some(Grouping::Rows));
    draft.constant("BY_SUMS", grouping == Some(Grouping::Sums));
    draft.size("right_count", rights);
    let place = given("place");
    let entry = matmul.groups.map(|own| load(kernel, own.table, place.clone()));
    let entry = entry.map_or(place, |entry| Term::call("saturated", [entry], Type::Index));
    draft.formula("table_entry(place: i32)", entry);
    draft.running(&[TILES, include_str!("wgsl/matmul.wgsl")], "multiply")
}

/// The operand, or its transpose unless it `is_upright`.
fn strided(kernel: &Kernel, operand: &Strided, shape: [Expr; 3], is_upright: bool) -> Matrices {
    Matrices::loaded(kernel, operand.buffer, shape, |[_, row, col]| {
        let [i, j] = if is_upright { [row, col] } else { [col, row] };
        (operand.offset + i * operand.strides[0] + j * operand.strides[1], Vec::new())
    })
}
