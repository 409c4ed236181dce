//! A product's [unpacked](tensorweld_ir::kernel::Matmul::unpacked) operand, as the functions that
//! `tile.cuh` describes.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, ValueId};

use crate::body::Body;
use crate::piece::Writer;

/// `RUN` in `tile.cuh`.
const RUN: i64 = 16;

pub fn write<'k>(out: Writer<'k>, unpacker: &Kernel) -> Writer<'k> {
    let mut body = Body::continuing(out, unpacker, RUN, Var::Row);
    let element = unpacker.body.len() as ValueId - 1;
    let codes = body.steady_loads(&[element]);
    body.out.open("template <int ITEMS> struct Codes");
    body.out.line("static constexpr int LANES = RUN;");
    codes.iter().for_each(|&id| body.declare_pack(id));
    body.out.close_with(";");

    body.item = "const Index row = first + i * step; const bool has_row = row < end;".into();
    let open = |body: &mut Body, parameters: &str, name: &str, rest: &str| {
        body.out.line(format!("template <int ITEMS{parameters}>"));
        body.out.open(format!(
            "TW_INLINE void {name}(Codes<ITEMS>& codes, Index first, int step, Index end, \
             Index group{rest}) const"
        ));
        body.out.line(format!("constexpr int LANES = RUN; const int count = {};", body.count()));
        codes.iter().for_each(|id| body.out.line(format!("auto& p{id} = codes.p{id};")));
    };
    open(&mut body, "", "fetch_codes", "");
    body.fetch(&codes, false);
    body.out.close();

    open(&mut body, ", class Put", "unpack", ", Put put");
    let lane = body.name(body.unrounded(element));
    let lane = match unpacker.cols.is_multiple_of(RUN) {
        true => lane,
        false => format!("l < count ? {lane} : 0"),
    };
    body.for_items(&[element], true, |body| {
        body.out.line(format!("float lanes[LANES]; EACH(l, LANES) lanes[l] = {lane};"));
        body.out
            .line("put(i, has_row && count > 0 ? packed<Element>(lanes) : Pack<Element, RUN>());");
    });
    body.out.close();
    body.out
}
