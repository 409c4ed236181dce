//! The map skeleton: each thread does one vector.

use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::{Expr, Var};

use crate::body::{Body, choose_lanes};
use crate::piece::{Family, Geometry, Piece, THREADS};

pub fn piece(kernel: &Kernel) -> Piece {
    let mut body = Body::new(kernel, choose_lanes(kernel, 1), Var::Col);
    let groups = kernel.cols.div_ceil(body.lanes);
    let vectors = kernel.rows * groups;
    body.out.constants(&[("LANES", body.lanes), ("ITEMS", 1)]);
    body.out.open("TW_INLINE void run(int block) const");
    body.out.line("if (is_reversed) block = blocks() - 1 - block;");
    body.out.line(format!("const Index vector = (Index)block * {THREADS} + threadIdx.x;"));
    body.out.line(format!("if (vector >= {}) return;", body.out.size(vectors)));
    let groups = body.out.size(groups);
    let row = if kernel.rows == Expr::ONE {
        "0".into()
    } else {
        format!("quotient<Index>(vector, {groups})")
    };
    body.out.line(format!("const Index row = {row}, group = vector - row * {groups};"));
    body.out.line("const bool has_row = true;");
    let count = if kernel.cols.is_multiple_of(body.lanes) { "LANES".into() } else { body.count() };
    body.item = format!("const int count = {count};");
    body.read_fault();
    let roots = body.point_roots();
    body.fetch(&roots, false);
    body.for_items(&roots, true, |body| body.store_item(&|_| String::new()));
    body.out.close();
    body.out.finish(Family::Light, Geometry::light(vectors.div_ceil(THREADS)))
}
