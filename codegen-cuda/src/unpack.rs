//! A product's [unpacked](tensorweld_ir::kernel::Matmul::unpacked) operand, as the functions that
//! `tile.cuh` describes.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, ValueId};

use crate::body::Body;
use crate::piece::Writer;

/// `RUN` in `tile.cuh`.
const RUN: i64 = 16;

const PLACE: &str = "Index first, int step, Index end, Index group";

/// With `is_ragged`, the last step reaches past the end of k, and must find zeros there.
pub fn write<'k>(out: Writer<'k>, unpacker: &Kernel, is_ragged: bool) -> Writer<'k> {
    let mut body = Body::continuing(out, unpacker, RUN, Var::Row);
    let element = unpacker.body.len() as ValueId - 1;
    let codes = body.steady_loads(&[element]);
    body.out.open("template <int ITEMS> struct Codes");
    body.out.line("static constexpr int LANES = RUN;");
    codes.iter().for_each(|&id| body.declare_pack(id));
    body.out.close_with(";");

    body.item = "const Index row = first + i * step; const bool has_row = row < end;".into();
    let open = |body: &mut Body, signature: &str| {
        body.out.open(format!("TW_INLINE void {signature} const"));
        body.out.line(format!("constexpr int LANES = RUN; const int count = {};", body.count()));
    };
    let name_codes = |body: &mut Body| {
        codes.iter().for_each(|id| body.out.line(format!("auto& p{id} = codes.p{id};")));
    };
    body.out.line("template <int ITEMS>");
    open(&mut body, &format!("prefetch_codes({PLACE})"));
    body.for_items(&[], true, |body| codes.iter().for_each(|&id| body.prefetch(id)));
    body.out.close();

    body.out.line("template <int ITEMS>");
    open(&mut body, &format!("fetch_codes(Codes<ITEMS>& codes, {PLACE})"));
    // Part of a run is read into zeros.
    if !unpacker.cols.is_multiple_of(RUN) {
        body.out.line("codes = {};");
    }
    name_codes(&mut body);
    body.fetch(&codes, false);
    body.out.close();

    body.out.line("template <int ITEMS, class Put>");
    open(&mut body, &format!("unpack(Codes<ITEMS>& codes, {PLACE}, Put put)"));
    name_codes(&mut body);
    let lane = body.name(body.unrounded(element));
    let lane = if is_ragged { format!("has_row && l < count ? {lane} : 0") } else { lane };
    body.for_items(&[element], true, |body| {
        body.out.line(format!("float lanes[LANES]; EACH(l, LANES) lanes[l] = {lane};"));
        body.out.line("put(i, packed<Element>(lanes));");
    });
    body.out.close();
    body.out
}
