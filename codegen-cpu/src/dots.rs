//! A matvec's products, by the runtime's routines. Those keep up with memory, even for quantised
//! weights.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Kernel, RowStart, Scalar, Store, StoredRows, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Statement, Term, Type};
use tensorweld_ir::{DType, Literal, Quantization, QuantizedParts};

use crate::blocks::Blocks;
use crate::names::{Variables, method, over_tile};
use crate::passes::{Action, Scope, Sink};
use crate::runs::Runs;

/// How many rows a routine takes.
const TOGETHER: i64 = 4;

pub struct Dot {
    pub total: ValueId,
    vector: ValueId,
    rows: StoredRows,
    /// If this is set, all of a tile's products are made at once.
    blocks: Option<Blocks>,
}

/// The dots that there is a routine for.
pub fn with_routines(kernel: &Kernel) -> Vec<Dot> {
    let dot = |total| match *kernel.op(total) {
        Scalar::Dot { stored: Some(StoredRows::Dense(rows)), .. }
            if kernel.bindings[rows.buffer].dtype == DType::F16 =>
        {
            None
        }
        Scalar::Dot {
            vector, stored: Some(rows @ StoredRows::Quantized { format, .. }), ..
        } if format.encoding().rounds_operand => {
            Some(Dot { total, vector, rows, blocks: Some(Blocks::of(rows, kernel.cols)?) })
        }
        Scalar::Dot { vector, stored, .. } => {
            Some(Dot { total, vector, rows: stored?, blocks: None })
        }
        _ => None,
    };
    kernel.ids().filter_map(dot).collect()
}

/// How many of the dots have a matrix in one of GGUF's formats.
pub fn count_of_blocks(kernel: &Kernel) -> usize {
    with_routines(kernel).iter().filter(|dot| dot.blocks.is_some()).count()
}

/// The kernel without the scalar code of the matrices that routines read. Its addresses would have the
/// loops over the vectors cut into short runs.
pub fn without_matrices(kernel: &Kernel) -> Kernel {
    let mut pruned = kernel.clone();
    for Dot { total, vector, rows, .. } in with_routines(kernel) {
        pruned.body[total as usize].op = Scalar::Dot { matrix: vector, vector, stored: Some(rows) };
    }
    let needed = pruned.needed_for(kernel.stores.iter().flat_map(Store::operands), |_| false);
    for id in kernel.ids().filter(|id| needed.binary_search(id).is_err()) {
        pruned.body[id as usize].op = Scalar::Const(Literal::of(0.0, kernel.dtype(id)));
    }
    pruned
}

/// Evaluates each vector once for the tile.
pub fn share_vectors(runs: &Runs, block: &mut Block, dots: &[Dot], scope: &mut Scope) {
    let cols = Term::from(runs.kernel.cols);
    for value in dots.iter().map(|dot| dot.vector).collect::<Scope>() {
        let new = Term::call(
            "Factor::new",
            [Term::given("call", Type::Opaque), cols.clone()],
            Type::Opaque,
        );
        let factor = block.define(format!("factor{value}"), new);
        runs.pass(block, &[Sink { value, action: Action::Share }], [0.into(), cols.clone()], scope);
        let is_int4 = |dot: &Dot| {
            matches!(dot.rows, StoredRows::Quantized { format: Quantization::Int4, .. })
        };
        if dots.iter().any(|dot| dot.vector == value && is_int4(dot)) {
            block.define(format!("arranged{value}"), method(&factor, "for_int4", [], Type::Opaque));
        }
        let own = dots.iter().filter(|dot| dot.vector == value);
        for format in BTreeSet::from_iter(own.filter_map(|dot| Some(dot.blocks.as_ref()?.format))) {
            let name = Term::given(format!("Quantization::{format:?}"), Type::Opaque);
            block.define(rounded(value, format), method(&factor, "rounded", [name], Type::Opaque));
        }
    }
}

fn rounded(vector: ValueId, format: Quantization) -> String {
    format!("rounded{vector}_{}", format as usize)
}

/// The products with all the tile's rows.
fn multiply_all(block: &mut Block, dot: &Dot, Blocks { format, parts, row }: &Blocks) -> Term {
    let given = |name: &str| Term::given(name, Type::Opaque);
    let lines = block.define(
        format!("lines{}", dot.total),
        Term::call("PerRow::new", [given("tile")], Type::Opaque),
    );
    block.repeat(over_tile("row", "rows"), |block, own| {
        block.call(".set", [lines.clone(), own.clone(), Term::index(*row, &|_| own.clone())]);
    });
    let vector = Place::new(rounded(dot.vector, *format), Type::Opaque).get();
    block.define(
        format!("products{}", dot.total),
        method(&vector, "times", [given("call"), given(parts), lines], Type::Opaque),
    )
}

/// A loop over the tile's rows, with the dots' totals defined. Rows that are read together lie far
/// apart, since a core reads several streams of memory faster than it does one.
pub fn each_row(
    variables: Variables,
    block: &mut Block,
    dots: &[Dot],
    fill: impl FnOnce(&mut Block),
) {
    let rows = over_tile("row", "rows");
    let whole = dots
        .iter()
        .filter_map(|dot| Some((dot.total, multiply_all(block, dot, dot.blocks.as_ref()?))));
    let whole = Vec::from_iter(whole);
    let fill = |block: &mut Block, row: Term| {
        for (total, products) in &whole {
            let product = method(products, "product", [row.clone()], Type::F32);
            block.push(Statement::Let(variables.place(*total), product));
        }
        fill(block);
    };
    let dots = Vec::from_iter(dots.iter().filter(|dot| dot.blocks.is_none()));
    if dots.is_empty() {
        return block.repeat(rows, fill);
    }
    let gap = block.define("gap", (&rows.end - &rows.start + (TOGETHER - 1)) / TOGETHER);
    block.repeat(Loop::new("leader", &rows.start, &rows.start + &gap), |block, leader| {
        // Those beyond the tile repeat its last row.
        let group = [0, 1, 2, 3].map(|place| {
            block.define(format!("row{place}"), (&leader + &gap * place).min(&rows.end - 1))
        });
        let products = Vec::from_iter(dots.iter().map(|dot| {
            block.define(format!("products{}", dot.total), multiply(variables, dot, &group))
        }));
        block.repeat(Loop::new("place", 0, TOGETHER), |block, place| {
            let row = block.define("row", &leader + &gap * &place);
            block.when(row.clone().lt(&rows.end), |block| {
                for (dot, products) in dots.iter().zip(products) {
                    let mut total = products.lane(&place);
                    if let StoredRows::Quantized { format: Quantization::Int8, parts } = dot.rows {
                        total = variables
                            .binding(parts.scales.buffer)
                            .offset(variables.index(parts.scales.offset))
                            .load()
                            * total;
                    }
                    block.push(Statement::Let(variables.place(dot.total), total));
                }
                fill(block, row.clone());
            });
        });
    });
}

/// The products of a group of rows. Those of i8 codes have yet to be scaled.
fn multiply(variables: Variables, dot: &Dot, group: &[Term; TOGETHER as usize]) -> Term {
    let starts = |RowStart { buffer, offset }: RowStart| {
        let each = group
            .iter()
            .map(|row| variables.binding(buffer).offset(Term::index(offset, &|_| row.clone())));
        Term::call("together", each, Type::Opaque)
    };
    let (factor, routine, rows) = match dot.rows {
        StoredRows::Quantized { format: Quantization::Int4, parts } => {
            ("arranged", "dot_int4".into(), vec![parts.codes, parts.scales])
        }
        StoredRows::Dense(rows)
        | StoredRows::Quantized { parts: QuantizedParts { codes: rows, .. }, .. } => {
            ("factor", format!("dot_{}", variables.0.bindings[rows.buffer].dtype), vec![rows])
        }
    };
    let factor = Place::new(format!("{factor}{}", dot.vector), Type::Opaque).get();
    method(&factor, &routine, rows.into_iter().map(starts), Type::Vector(DType::F32, TOGETHER))
}
