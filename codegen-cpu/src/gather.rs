//! The loops that put together a block of a gathered operand, such as a convolution's patches.
//!
//! An address or a bound is mostly a sum of what the row adds and what the column does. The
//! columns' parts are tabulated, so that the innermost loop divides nothing.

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
    let (variables, mut tables) = (Variables(kernel), Vec::new());
    let mut looked_up = |e: Expr| {
        let by_col = e.with(Var::Row, Expr::ZERO);
        if by_col.divisions() == 0 || !by_col.uses(Var::Col) || (e - by_col).uses(Var::Col) {
            return variables.index(e);
        }
        let table = run_of(format!("table{}", tables.len()), Type::Index);
        tables.push((table.clone(), variables.index(by_col)));
        variables.index(e - by_col) + table.at(Term::named("i")).get()
    };
    let address = variables.binding(buffer).offset(looked_up(offset));
    let holds = Term::all(guard.iter().map(|&bound| looked_up(bound).is_non_negative()));
    let from = Place::new("from", Type::Vector(kernel.bindings[buffer].dtype, run));

    let mut block = Block::default();
    variables.define_bindings(&mut block);
    block.define("batch", given("tile.batch"));
    let cols = over_tile("at", "cols").step_by(given("RUN as i64"));
    let count = (&cols.end - &cols.counter).min(&cols.step);
    block.repeat(cols, |block, at| {
        block.define("n", count);
        for (table, entry) in tables {
            block.declare(&table);
            each_lane(block, |block, lane| {
                block.define("col", &at + &lane);
                block.assign(&table.at(lane), entry);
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
            each_lane(block, |block, lane| {
                block.define("col", &at + &lane);
                let to = block.define("to", room.offset(lane * run));
                let holds = block.define("holds", holds);
                let fill = |block: &mut Block, value: &dyn Fn(Term) -> Term| {
                    block.repeat(Loop::unrolled("lane", run), |block, lane| {
                        block.store(to.clone().offset(&lane), value(lane))
                    });
                };
                block.when(holds.clone(), |block| {
                    block.declare(&from);
                    block.push(Statement::LoadVector {
                        vector: from.clone(),
                        address,
                        lanes: None,
                    });
                    fill(block, &|lane| from.get().lane(lane));
                });
                block.when(holds.negated(), |block| fill(block, &|_| Term::zero(Type::F32)));
            });
        });
    });
    block
}
