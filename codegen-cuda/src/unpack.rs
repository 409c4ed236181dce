//! A product's [unpacked](tensorweld_ir::kernel::Unpacked) operand, as the functions that `tile.cuh`
//! describes.

use tensorweld_ir::kernel::{Kernel, ValueId};
use tensorweld_ir::loops::{Place, Term, Type};
use tensorweld_ir::{DType, Var};

use crate::epilogue::{ITEMS, counted, thread_for, write_rooms};
use crate::piece::Members;
use crate::vectors::Vectors;

/// `RUN` in `tile.cuh`.
const RUN: i64 = 16;

/// With `is_ragged`, the last step reaches past the end of k, and must find zeros there.
pub fn write(members: &mut Members, unpacker: &Kernel, dtype: DType, is_ragged: bool) {
    let (vectors, element) =
        (Vectors::new(unpacker, RUN, Var::Row), unpacker.body.len() as ValueId - 1);
    let (mut thread, codes) = (thread_for(&vectors), vectors.invariant_loads(&[element]));
    let parameters = write_rooms(members, &mut thread, ["Codes", "codes"], &codes);

    let mut prefetch = counted(&vectors);
    thread.each_item(&mut prefetch, |block| {
        codes.iter().for_each(|&id| thread.at(0).prefetch(block, id))
    });
    members.template("int ITEMS").procedure(
        format_args!("prefetch_codes({ITEMS})"),
        &parameters,
        &prefetch,
    );

    let mut fetch = counted(&vectors);
    // Part of a run is read into zeros.
    if vectors.is_ragged() {
        let packs = codes.iter().filter_map(|&id| thread.pack(id));
        thread.each_item(&mut fetch, |block| {
            packs.for_each(|pack| block.assign(&pack, Term::zero(pack.ty)))
        });
    }
    thread.fetch(&mut fetch, &codes, false);
    members.template("int ITEMS").procedure(
        format_args!("fetch_codes(Codes<ITEMS>& codes, {ITEMS})"),
        &parameters,
        &fetch,
    );

    let mut unpack = counted(&vectors);
    thread.for_items(&mut unpack, &[element], |thread, block| {
        let mut lane = thread.value(vectors.unrounded(element));
        if is_ragged {
            let exists = [Place::flag("has_row").get(), Term::named("l").lt(Term::named("count"))];
            lane = Term::all(exists).select(lane, Term::zero(Type::F32));
        }
        let run = thread.packed(block, dtype, lane);
        block.call("put", [Term::named("i"), run]);
    });
    let signature = format!("unpack(Codes<ITEMS>& codes, {ITEMS}, Put put)");
    members.template("int ITEMS, class Put").procedure(signature, &parameters, &unpack);
}
