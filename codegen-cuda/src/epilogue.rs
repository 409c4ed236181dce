//! The body of a matmul or scatter, as the functions that `tile.cuh` describes.

use tensorweld_ir::kernel::{Kernel, Scalar, ValueId};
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

    let mut streams: Vec<ValueId> = (0..kernel.body.len() as ValueId).collect();
    streams.retain(|&id| body.stream(id).is_some() && body.op(id).operands().is_empty());
    let by_row: Vec<ValueId> =
        streams.iter().copied().filter(|&id| body.by_row[id as usize]).collect();
    body.out.constants(&[(
        "LOADED_BYTES",
        by_row.iter().map(|&id| body.dtype(id).size() as i64).sum(),
    )]);
    body.out.open("TW_INLINE void prefetch(Index row, Index group) const");
    for id in by_row {
        if let (Some((buffer, offset)), Scalar::Load { guard, .. }) = (body.stream(id), body.op(id))
        {
            let (wanted, place) = (conjunction(body.holds(guard)), body.index(offset));
            body.out.line(format!("if ({wanted}) ptx::prefetch_to_l2(b{buffer} + {place});"));
        }
    }
    body.out.close();

    body.out.open("template <int ITEMS> struct Loads");
    streams.iter().for_each(|&id| body.declare_pack(id));
    body.out.close_with(";");
    body.item = "const Index row = first + i * step; const bool has_row = row < end;".into();
    let begin = |body: &mut Body, head: &str| {
        body.out.open(head);
        body.out.line(format!("const int count = {};", body.count()));
        streams.iter().for_each(|id| body.out.line(format!("auto& p{id} = loads.p{id};")));
    };
    body.out.line("template <int ITEMS>");
    let place = "Loads<ITEMS>& loads, Index first, int step, Index end, Index group";
    begin(&mut body, &format!("TW_INLINE void fetch({place}) const"));
    body.fetch(&streams, false);
    body.out.close();

    body.out.line("template <int ITEMS, class Accumulator>");
    let rest = "Accumulator accumulator, float (&sums)[SUMS + 1][LANES]";
    begin(&mut body, &format!("TW_INLINE void finish({place}, {rest}) const"));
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
