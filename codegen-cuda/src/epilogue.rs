//! The body of a matmul or scatter, as the functions that `tile.cuh` describes.

use tensorweld_ir::kernel::{Kernel, Scalar, Store, Value, ValueId};
use tensorweld_ir::loops::{Block, Place, Term, Type};
use tensorweld_ir::{Expr, Var};

use crate::names::{binding, by_number, given};
use crate::piece::Members;
use crate::print::BRACES;
use crate::thread::Thread;
use crate::tile::Epilogue;
use crate::vectors::{Vectors, choose_lanes};

/// Where the items of a function are: the rows `first + i * step` that lie before `end`.
pub const ITEMS: &str = "Index first, int step, Index end, Index group";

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

/// What the kernel's body asks of each point.
pub fn weigh(kernel: &Kernel, may_be_direct: bool) -> Epilogue {
    let (by_row, by_col) = (kernel.varies_with(Var::Row), kernel.varies_with(Var::Col));
    let (sums, is_load) =
        (kernel.column_sums().len(), |id| matches!(kernel.op(id), Scalar::Load { .. }));
    let loads = kernel.ids().filter(|&id| is_load(id) && by_col[id as usize]).count();
    let (has_sums, vectors) = (sums > 0, if sums > 0 { (loads + sums) as i64 } else { 0 });
    let looks_up = kernel.body.iter().any(|value| matches!(value.op, Scalar::Position { .. }));
    let direct_stores =
        direct_stores(kernel).filter(|_| may_be_direct).map_or(0, |stores| stores.len() as i64);
    let mut epilogue = Epilogue {
        looks_up,
        direct_stores,
        has_sums,
        vectors,
        operations: sums as i64,
        ..Epilogue::NONE
    };
    for (_, value) in kernel.body.iter().enumerate().filter(|&(id, _)| by_row[id] && by_col[id]) {
        match value.op {
            Scalar::Load { .. } => epilogue.loaded_bytes += value.dtype.size() as i64,
            Scalar::Random(..) => epilogue.operations += 24,
            Scalar::Unary(..) => epilogue.operations += 4,
            _ => epilogue.operations += 1,
        }
    }
    let stored = kernel.stores.iter().filter(|store| store.offset().is_some());
    let stored = stored.map(|store| kernel.dtype(store.value()).size() as i64);
    Epilogue { bytes: epilogue.loaded_bytes + stored.sum::<i64>(), ..epilogue }
}

/// A piece with a direct epilogue. Its lanes are the two neighbouring columns that a thread has of
/// the accumulators, and its `finish` leaves each store's pair of them in `words`.
pub fn write_direct(kernel: &Kernel, sizes: [Expr; 5]) -> Members<'_> {
    let (vectors, stores) =
        (Vectors::new(kernel, 2, Var::Row), direct_stores(kernel).unwrap_or_default());
    let (mut members, mut thread, mut parameters) = begin(kernel, &vectors, sizes);
    let words = Place::array("words", Type::Opaque, [(stores.len() as i64).into(), given("ITEMS")]);
    let mut finish = counted(&vectors);
    thread.fetch(&mut finish, &kernel.point_roots(), false);
    thread.for_items(&mut finish, &kernel.point_roots(), |thread, block| {
        for (number, store) in (0..).zip(&stores) {
            block.scoped(|block| {
                let pair = thread.packed(
                    block,
                    vectors.dtype(store.value),
                    thread.value(vectors.unrounded(store.value)),
                );
                block.assign(
                    &words.at(number).at(Term::named("i")),
                    Term::call("first_word", [pair], Type::Opaque),
                );
            });
        }
    });
    parameters.push(words);
    write_finish(
        &mut members,
        &format!("unsigned (&words)[{}][ITEMS]", stores.len()),
        &parameters,
        &finish,
    );
    members
}

/// A piece that has the epilogue's members, and `sizes()` for the batch, m, n, k and the splits.
pub fn write(kernel: &Kernel, sizes: [Expr; 5]) -> Members<'_> {
    const SUMS: &str = "float (&sums)[SUMS + 1][LANES]";
    let vectors = Vectors::new(kernel, choose_lanes(kernel, 4), Var::Row);
    let (mut members, mut thread, mut parameters) = begin(kernel, &vectors, sizes);
    let sums = Place::array("sums", Type::F32, [given("SUMS + 1"), vectors.lanes.into()]);
    let mut finish = counted(&vectors);
    thread.read_fault(&mut finish);
    thread.store_points(&mut finish, &|number| Some(sums.at(number as i64)));
    parameters.push(sums.clone());
    write_finish(&mut members, SUMS, &parameters, &finish);

    let summed = Vec::from_iter(kernel.column_sums().into_iter().map(|own| binding(kernel, own)));
    if !summed.is_empty() {
        members.function("float* partial_sums(int number)", by_number("number", summed));
    }
    members
}

fn write_finish(members: &mut Members, results: &str, parameters: &[Place], body: &Block) {
    let signature =
        format!("finish(Loads<ITEMS>& loads, {ITEMS}, Accumulator accumulator, {results})");
    members.template("int ITEMS, class Accumulator").procedure(signature, parameters, body);
}

/// The start of a function that is given a `group`.
pub fn counted(vectors: &Vectors) -> Block {
    Block::of(|block| _ = block.define("count", vectors.count()))
}

/// A thread for a function that is given its [`ITEMS`].
pub fn thread_for(vectors: &Vectors) -> Thread<'_> {
    let item = Block::of(|item| {
        let row = item.define("row", given("first") + Term::named("i") * given("step"));
        item.define("has_row", row.lt(given("end")));
    });
    Thread::new(vectors, given("ITEMS"), item)
}

/// Adds a struct `name` with room for `loads`, and has them go to the one called `variable`. Gives
/// the variables of a function that is given that and its [`ITEMS`].
pub fn write_rooms(
    members: &mut Members,
    thread: &mut Thread,
    [name, variable]: [&str; 2],
    loads: &[ValueId],
) -> Vec<Place> {
    let fields = Block::of(|fields| {
        loads.iter().for_each(|&id| fields.declare(&thread.room_for(id, format!("p{id}"), None)))
    });
    members.template("int ITEMS").record(name, &fields);
    let mut parameters = vec![Place::index("group")];
    for &id in loads {
        let room = thread.room_for(id, format!("{variable}.p{id}"), None);
        thread.keep_in(id, room.clone(), false);
        parameters.push(room);
    }
    parameters
}

/// Writes all that comes before `finish`. Gives the thread as that finds it, and its variables.
fn begin<'k, 'v>(
    kernel: &'k Kernel,
    vectors: &'v Vectors,
    sizes: [Expr; 5],
) -> (Members<'k>, Thread<'v>, Vec<Place>) {
    let (mut members, mut thread) = (Members::new(kernel), thread_for(vectors));
    let streams = Vec::from_iter(vectors.plain_streams());
    members.constants(&[("LANES", vectors.lanes), ("SUMS", kernel.column_sums().len() as i64)]);
    members
        .function("Sizes<Index> sizes()", Term::call(BRACES, sizes.map(Term::from), Type::Opaque));

    let parameters = write_rooms(&mut members, &mut thread, ["Loads", "loads"], &streams);
    let mut fetch = counted(vectors);
    thread.fetch(&mut fetch, &streams, false);
    members.template("int ITEMS").procedure(
        format_args!("fetch(Loads<ITEMS>& loads, {ITEMS})"),
        &parameters,
        &fetch,
    );
    (members, thread, parameters)
}
