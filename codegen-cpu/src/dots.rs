//! A matvec's products, by the runtime's routines. Those keep up with memory, even for quantised
//! weights.

use tensorweld_ir::kernel::{Kernel, RowStart, Scalar, StoredRows, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Statement, Term, Type};
use tensorweld_ir::{DType, Quantization, QuantizedParts};

use crate::names::{Variables, method, over_tile};
use crate::passes::{Action, Scope, Sink};
use crate::runs::Runs;

/// How many rows a routine takes.
const TOGETHER: i64 = 4;

pub struct Dot {
    pub total: ValueId,
    vector: ValueId,
    rows: StoredRows,
}

/// The dots that there is a routine for.
pub fn with_routines(kernel: &Kernel) -> Vec<Dot> {
    let dot = |total| match *kernel.op(total) {
        Scalar::Dot { stored: Some(StoredRows::Dense(rows)), .. }
            if kernel.bindings[rows.buffer].dtype == DType::F16 =>
        {
            None
        }
        Scalar::Dot { stored: Some(StoredRows::Quantized { format, .. }), .. }
            if format.encoding().rounds_operand =>
        {
            None
        }
        Scalar::Dot { vector, stored, .. } => Some(Dot { total, vector, rows: stored? }),
        _ => None,
    };
    kernel.ids().filter_map(dot).collect()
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
    }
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
    if dots.is_empty() {
        return block.repeat(rows, |block, _| fill(block));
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
            block.when(row.lt(&rows.end), |block| {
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
                fill(block);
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
