//! The loops that put together a block of a gathered operand, such as a convolution's patches.
//!
//! An address or a bound is mostly a sum of what the row adds and what the column does. The
//! columns' parts are tabulated, so that the innermost loop divides nothing. Most rows are clear of
//! the padding, and where runs are short those get a loop that tests no bound.

use tensorweld_ir::kernel::{Gathered, Kernel};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Statement, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::names::{Variables, given, over_tile, run_of};
use crate::runs::each_lane;

pub fn lower(
    kernel: &Kernel,
    buffer: usize,
    &Gathered { run, offset, ref guard }: &Gathered,
) -> Block {
    /// Longer runs take far longer to copy than to test.
    const SHORT_RUN: i64 = 4;
    let (variables, mut tables) = (Variables(kernel), Vec::new());
    // The value at a point, and the least in its row if that is known.
    let mut looked_up = |e: Expr| {
        let by_col = e.with(Var::Row, Expr::ZERO);
        if by_col.divisions() == 0 || !by_col.uses(Var::Col) || (e - by_col).uses(Var::Col) {
            return (variables.index(e), (!e.uses(Var::Col)).then(|| variables.index(e)));
        }
        let table = run_of(format!("table{}", tables.len()), Type::Index);
        let least = Place::new(format!("least{}", tables.len()), Type::Index);
        tables.push((table.clone(), least.clone(), variables.index(by_col)));
        let by_row = variables.index(e - by_col);
        (&by_row + table.at(Term::named("i")).get(), Some(by_row + least.get()))
    };
    let address = variables.binding(buffer).offset(looked_up(offset).0);
    let (bounds, least): (Vec<Term>, Vec<Option<Term>>) =
        guard.iter().map(|&bound| looked_up(bound)).unzip();
    let all_hold = |bounds: Vec<Term>| Term::all(bounds.into_iter().map(Term::is_non_negative));
    let least: Option<Vec<Term>> = least.into_iter().collect();
    let is_clear = least.filter(|_| run <= SHORT_RUN && !guard.is_empty()).map(all_hold);
    let holds = all_hold(bounds);
    let from = Place::new("from", Type::Vector(kernel.bindings[buffer].dtype, run));

    let mut block = Block::default();
    variables.define_bindings(&mut block);
    block.define("batch", given("tile.batch"));
    let cols = over_tile("at", "cols").step_by(given("RUN as i64"));
    let count = (&cols.end - &cols.counter).min(&cols.step);
    block.repeat(cols, |block, at| {
        block.define("n", count);
        for (table, least, entry) in tables {
            block.declare(&table);
            block.declare(&least);
            block.assign(&least, i64::from(i32::MAX));
            each_lane(block, |block, lane| {
                block.define("col", &at + &lane);
                block.assign(&table.at(lane), entry);
                block.assign(&least, least.get().min(table.at(Term::named("i")).get()));
            });
        }
        block.repeat(over_tile("row", "rows"), |block, row| {
            let room = block.define(
                "room",
                Term::call(
                    "tile.room_at",
                    [row, at.clone(), run.into()],
                    Type::Pointer(DType::F32),
                ),
            );
            let copy = |block: &mut Block, holds: Term| {
                each_lane(block, |block, lane| {
                    block.define("col", &at + &lane);
                    let to = block.define("to", room.clone().offset(lane * run));
                    let holds = block.define("holds", holds);
                    let fill = |block: &mut Block, value: &dyn Fn(Term) -> Term| {
                        block.repeat(Loop::unrolled("lane", run), |block, lane| {
                            block.store(to.clone().offset(&lane), value(lane))
                        });
                    };
                    block.when(holds.clone(), |block| {
                        block.declare(&from);
                        let (vector, address) = (from.clone(), address.clone());
                        block.push(Statement::LoadVector { vector, address, lanes: None });
                        fill(block, &|lane| from.get().lane(lane));
                    });
                    block.when(holds.negated(), |block| fill(block, &|_| Term::zero(Type::F32)));
                })
            };
            let Some(is_clear) = is_clear else { return copy(block, holds) };
            let is_clear = block.define("is_clear", is_clear);
            block.when(is_clear.clone(), |block| copy(block, Term::all([])));
            block.when(is_clear.negated(), |block| copy(block, holds));
        });
    });
    block
}
