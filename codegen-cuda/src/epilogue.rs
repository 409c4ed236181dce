//! The body of a matmul or scatter, as the functions that `tile.cuh` describes.

use tensorweld_ir::kernel::{Kernel, Scalar};
use tensorweld_ir::{Expr, Var};

use crate::body::{Body, choose_lanes, conjunction};
use crate::piece::Writer;

/// A piece that has the epilogue's members, and `sizes()` for the batch, m, n and k.
pub fn write(kernel: &Kernel, sizes: [Expr; 4], splits: i64) -> Writer<'_> {
    let mut body = Body::new(kernel, choose_lanes(kernel, 4), Var::Row);
    let sums = body.column_sums();
    body.out.constants(&[("LANES", body.lanes), ("SUMS", sums.len() as i64)]);
    let sizes = sizes.map(|size| body.out.size(size)).join(", ");
    body.out.function("Sizes<Index> sizes()", format!("{{{sizes}, {splits}}}"));

    body.out.open("TW_INLINE void prefetch(Index row, Index group) const");
    for (id, value) in (0..).zip(&body.kernel.body.clone()) {
        if let (Some((buffer, offset)), Scalar::Load { guard, .. }) = (body.stream(id), &value.op)
            && body.by_row[id as usize]
            && value.op.operands().is_empty()
        {
            let (wanted, place) = (conjunction(body.holds(guard)), body.index(offset));
            body.out.line(format!("if ({wanted}) ptx::prefetch_to_l2(b{buffer} + {place});"));
        }
    }
    body.out.close();

    body.out.line("template <int ITEMS, class Accumulator>");
    body.out.open(
        "TW_INLINE void finish(Index first, int step, Index end, Index group, \
         Accumulator accumulator, float (&sums)[SUMS + 1][LANES]) const",
    );
    body.out.line(format!("const int count = {};", body.count()));
    body.item = "const Index row = first + i * step; const bool has_row = row < end;".into();
    body.read_fault();
    let roots = body.point_roots();
    body.fetch(&roots, false);
    body.for_items(&roots, true, |body| body.store_item(&|number| format!("sums[{number}]")));
    body.out.close();

    body.out.open(
        "TW_INLINE void store_sums(Index strip, Index group, float (&sums)[SUMS + 1][LANES]) const",
    );
    for (number, buffer) in sums.into_iter().enumerate() {
        let (count, cols) = (body.count(), body.out.size(kernel.cols));
        let first = format!("b{buffer} + strip * {cols} + group * LANES");
        body.out.line(if kernel.cols.is_multiple_of(body.lanes) {
            format!("if ({count}) packed<float>(sums[{number}]).write({first});")
        } else {
            format!("EACH(l, LANES) if (l < {count}) ({first})[l] = sums[{number}][l];")
        });
    }
    body.out.close();
    body.out
}
