//! The body of a matmul or scatter, as the functions that `tile.cuh` describes.

use tensorweld_ir::kernel::{Kernel, Scalar, Store, Value, ValueId};
use tensorweld_ir::{Expr, Var};

use crate::body::{Body, choose_lanes, conjunction};
use crate::piece::Writer;
use crate::scalar::stored_type;

/// A store of a 16-bit matrix that a tensor map can describe.
pub struct DirectStore {
    pub buffer: usize,
    pub first: Expr,
    pub pitch: Expr,
    value: ValueId,
}

/// The stores of a direct epilogue: one that loads nothing for each point, and so can work on the
/// accumulators as they lie in registers, and leave its results to the tensor memory accelerator.
pub fn direct_stores(kernel: &Kernel) -> Option<Vec<DirectStore>> {
    let (by_row, by_col) = (kernel.varies_with(Var::Row), kernel.varies_with(Var::Col));
    let is_heavy = |(id, value): (usize, &Value)| match value.op {
        Scalar::Load { .. } => by_row[id] && by_col[id],
        // Unrolled for every accumulator, these would be too much code.
        Scalar::Position { .. } | Scalar::Random(..) => true,
        _ => false,
    };
    let [row, col] =
        [(Var::Row, kernel.rows), (Var::Col, kernel.cols)].map(|(v, n)| Expr::var(v, n));
    let store =
        |store: &Store| {
            let &Store::Point { buffer, offset, value } = store else { return None };
            let at = |row: i64| offset.with(Var::Col, Expr::ZERO).with(Var::Row, row.into());
            let (first, pitch, dtype) = (at(0), at(1) - at(0), kernel.bindings[buffer].dtype);
            let is_aligned = [first, pitch, kernel.cols].iter().all(|size| size.is_multiple_of(8));
            let is_matrix = first + row * pitch + col == offset
                && !first.has_vars()
                && (pitch - kernel.cols).is_non_negative();
            (dtype.is_float() && dtype.size() == 2 && is_aligned && is_matrix)
                .then_some(DirectStore { buffer, first, pitch, value })
        };
    let is_accumulator = |value: &&Value| matches!(value.op, Scalar::Accumulator(_));
    let accumulators = kernel.body.iter().filter(is_accumulator).count();
    let is_light = !kernel.body.iter().enumerate().any(is_heavy)
        && kernel.body.len() <= 48
        && kernel.stores.len() <= 1 + accumulators;
    kernel.stores.iter().map(store).collect::<Option<_>>().filter(|_| is_light)
}

/// A piece with a direct epilogue. Its lanes are the two neighbouring columns that a thread has of
/// the accumulators, and its `finish` leaves each store's pair of them in `words`.
pub fn write_direct(kernel: &Kernel, sizes: [Expr; 4], splits: i64) -> Writer<'_> {
    let (mut body, streams) = begin(kernel, 2, sizes, splits);
    let stores = direct_stores(kernel).unwrap_or_default();
    let rest = format!("unsigned (&words)[{}][ITEMS]", stores.len());
    open_finish(&mut body, &streams, &rest);
    let roots = body.point_roots();
    body.fetch(&roots, false);
    body.for_items(&roots, true, |body| {
        for (number, store) in stores.iter().enumerate() {
            let (name, dtype) = (body.name(body.unrounded(store.value)), body.dtype(store.value));
            body.out.line(format!(
                "{{ float lanes[2]; EACH(l, 2) lanes[l] = {name}; \
                 words[{number}][i] = packed<{}>(lanes).words[0]; }}",
                stored_type(dtype)
            ));
        }
    });
    body.out.close();
    body.out
}

/// A piece that has the epilogue's members, and `sizes()` for the batch, m, n and k.
pub fn write(kernel: &Kernel, sizes: [Expr; 4], splits: i64) -> Writer<'_> {
    let (mut body, streams) = begin(kernel, choose_lanes(kernel, 4), sizes, splits);
    open_finish(&mut body, &streams, "float (&sums)[SUMS + 1][LANES]");
    body.read_fault();
    let roots = body.point_roots();
    body.fetch(&roots, false);
    body.for_items(&roots, true, |body| body.store_item(&|number| format!("sums[{number}]")));
    body.out.close();

    body.out.open(
        "TW_INLINE void store_sums(Index strip, Index group, float (&sums)[SUMS + 1][LANES]) const",
    );
    for (number, buffer) in body.column_sums().into_iter().enumerate() {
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

const PLACE: &str = "Loads<ITEMS>& loads, Index first, int step, Index end, Index group";

fn open_finish(body: &mut Body, streams: &[ValueId], results: &str) {
    body.out.line("template <int ITEMS, class Accumulator>");
    open(body, streams, &format!("finish({PLACE}, Accumulator accumulator, {results})"));
}

fn open(body: &mut Body, streams: &[ValueId], signature: &str) {
    body.out.open(format!("TW_INLINE void {signature} const"));
    body.out.line(format!("const int count = {};", body.count()));
    streams.iter().for_each(|id| body.out.line(format!("auto& p{id} = loads.p{id};")));
}

/// Writes all that comes before `finish`, and gives the loads that `fetch` makes.
fn begin(kernel: &Kernel, lanes: i64, sizes: [Expr; 4], splits: i64) -> (Body<'_>, Vec<ValueId>) {
    let mut body = Body::new(kernel, lanes, Var::Row);
    body.out.constants(&[("LANES", lanes), ("SUMS", body.column_sums().len() as i64)]);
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
    body.out.line("template <int ITEMS>");
    open(&mut body, &streams, &format!("fetch({PLACE})"));
    body.fetch(&streams, false);
    body.out.close();
    (body, streams)
}
