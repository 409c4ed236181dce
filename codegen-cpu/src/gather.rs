//! The loops that put together a block of a gathered operand, such as a convolution's patches.
//!
//! An address or a bound is mostly a sum of what the row adds and what the column does. The
//! columns' parts are tabulated, so that the innermost loop divides nothing.

use tensorweld_ir::kernel::Gathered;
use tensorweld_ir::{DType, Expr, Schema, Var};

use crate::scalar;
use crate::text::{Text, block, emit};

pub fn write(text: &mut Text, schema: &Schema, buffer: usize, dtype: DType, gathered: &Gathered) {
    let Gathered { run, offset, guard } = gathered;
    let mut tables = Vec::new();
    let mut looked_up = |expr: Expr| {
        let by_col = expr.with(Var::Row, Expr::ZERO);
        if by_col.divisions() == 0 || !by_col.uses(Var::Col) || (expr - by_col).uses(Var::Col) {
            return scalar::index(schema, expr);
        }
        tables.push(scalar::index(schema, by_col));
        format!("{} + table{}.get(i)", scalar::index(schema, expr - by_col), tables.len() - 1)
    };
    let offset = looked_up(*offset);
    let tests = guard.iter().map(|&bound| format!("({} >= 0)", looked_up(bound)));
    let holds = tests.reduce(|all, test| format!("{all} & {test}")).unwrap_or("true".to_owned());
    let (stored, value) = (scalar::memory_type(dtype), scalar::from_memory(dtype, "from[lane]"));

    emit!(text, "let (source, batch) = (call.buffer::<{stored}>({buffer}), tile.batch);");
    block!(text, "for at in tile.cols.clone().step_by(RUN)" => {
        emit!(text, "let n = i64::min(tile.cols.end - at, RUN as i64);");
        for (number, entry) in tables.iter().enumerate() {
            emit!(text, "let mut table{number} = Run::empty();");
            emit!(text, "for col in at..at + n {{ table{number}.set(col - at, {entry}); }}");
        }
        block!(text, "for row in tile.rows.clone()" => {
            emit!(text, "let room = tile.room_at::<{run}>(row, at);");
            block!(text, "for i in 0..n" => {
                emit!(text, "let (col, to) = (at + i, room.offset(i as isize));");
                block!(text, "if {holds}" => {
                    emit!(text, "let from: [{stored}; {run}] = *source.offset(({offset}) as isize).cast();");
                    emit!(text, "for lane in 0..{run} {{ (*to)[lane] = {value}; }}");
                });
                emit!(text, "else {{ *to = [0.0; {run}]; }}");
            });
        });
    });
}
