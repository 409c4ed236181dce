//! The functions through which a hand-written skeleton reads and writes matrices, in runs of four columns.

use tensorweld_ir::kernel::{Guard, Kernel, Scalar, Skeleton, Store, Value};
use tensorweld_ir::loops::{Block, Loop, Place, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::draft::Draft;
use crate::points::{At, Points};

const RUN: Type = Type::Vector(DType::F32, 4);
const PARAMETERS: &str = "batch: i32, row: i32, number: i32";

/// A batch of matrices whose elements are a map's last value, or are what its stores are given.
pub struct Matrices {
    pub map: Kernel,
    pub count: Expr,
}

impl Matrices {
    /// `place` makes an offset and a guard of the batch, the row and the column.
    pub fn loaded(
        kernel: &Kernel,
        buffer: usize,
        shape: [Expr; 3],
        place: impl FnOnce([Expr; 3]) -> (Expr, Guard),
    ) -> Matrices {
        let (offset, guard) = place(variables(shape));
        let dtype = kernel.bindings[buffer].dtype;
        let body = vec![Value { op: Scalar::Load { buffer, offset, guard }, dtype }];
        Matrices::of(kernel, shape, body, Vec::new())
    }

    pub fn stored(
        kernel: &Kernel,
        buffer: usize,
        shape: [Expr; 3],
        offset: impl FnOnce([Expr; 3]) -> Expr,
    ) -> Matrices {
        let body = vec![Value { op: Scalar::Accumulator(0), dtype: DType::F32 }];
        let store = Store::Point { buffer, offset: offset(variables(shape)), value: 0 };
        Matrices::of(kernel, shape, body, vec![store])
    }

    /// The map's rows, cut into matrices of `rows` each.
    pub fn stacked(map: &Kernel, count: Expr, rows: Expr) -> Matrices {
        let [batch, row, _] = variables([count, rows, map.cols]);
        let placed = |e: Expr| e.with(Var::Row, batch * rows + row);
        Matrices { map: Kernel { rows, ..map.map_expressions(&placed, &placed) }, count }
    }

    fn of(kernel: &Kernel, shape: [Expr; 3], body: Vec<Value>, stores: Vec<Store>) -> Matrices {
        let ([count, rows, cols], bindings) = (shape, kernel.bindings.clone());
        let (name, skeleton) = (String::new(), Skeleton::Map);
        Matrices {
            map: Kernel { name, skeleton, rows, cols, bindings, body, stores, ..*kernel },
            count,
        }
    }

    /// A function's first point, and whether it exists.
    fn start(&self, draft: &Draft) -> (At, Expr, Term) {
        let Kernel { rows, cols, .. } = self.map;
        let (batch, row) = (draft.parameter("batch", self.count), draft.parameter("row", rows));
        let given = |name| Term::given(name, Type::Index);
        let exists = Term::all([given("row").lt(rows), given("number").lt(cols.div_ceil(4))]);
        (At { batch, row, col: Expr::ZERO }, draft.parameter("number", cols.div_ceil(4)), exists)
    }

    /// Whether the rows' ends lie in quads that can be read whole.
    fn is_padded(&self, points: &[At]) -> bool {
        let [Value { op: Scalar::Load { offset, ref guard, .. }, .. }] = self.map.body[..] else {
            return false;
        };
        let first = offset.with(Var::Col, points[0].col);
        let follows = |(lane, at): (i64, &At)| offset.with(Var::Col, at.col) == first + lane;
        guard.is_empty() && first.is_multiple_of(4) && (0..).zip(points).all(follows)
    }

    /// Declares `name(batch, row, number)`, which gives that run, with zeros beyond the matrix.
    pub fn reader(&self, draft: &Draft, name: &str) {
        let ((first, number, exists), cols) = (self.start(draft), self.map.cols);
        let (mut body, result, run) =
            (Block::default(), Place::new("result", RUN), first.run(number, 4));
        let (is_whole, is_padded) = (cols.is_multiple_of(4), self.is_padded(&run));
        body.declare(&result);
        body.when(exists, |block| {
            let mut points = Points::new(draft, &self.map);
            let lanes = run.iter().map(|&at| {
                let col = draft.index(at.col);
                let at = match is_whole || is_padded {
                    true => at,
                    false => At {
                        col: draft.coordinate(block, "col", col.clone().min(cols - 1), cols),
                        ..at
                    },
                };
                let value = points.result(block, at);
                if is_whole {
                    value
                } else {
                    col.lt(cols).select(value, Term::given("0.0", Type::F32))
                }
            });
            let run = Term::call("vec4f", Vec::from_iter(lanes), RUN);
            block.assign(&result, run);
        });
        draft.function(format_args!("{name}({PARAMETERS})"), &body, Some(result.get()));
    }

    /// Declares `name(batch, row, number, sums)`, which makes the stores of that run's points, if they exist.
    pub fn writer(&self, draft: &Draft, name: &str) {
        let ((first, number, exists), cols) = (self.start(draft), self.map.cols);
        let (mut body, sums) = (Block::default(), Term::given("sums", RUN));
        let mut points = Points::new(draft, &self.map);
        body.return_unless(exists);
        if cols.is_multiple_of(4) {
            let run = first.run(number, 4);
            for (lane, &at) in (0..).zip(&run) {
                points.give_accumulators(at, &[sums.clone().lane(lane)]);
            }
            points.store(&mut body, &run, |_| true);
        } else {
            let start = draft.index(number * 4);
            let header = Loop::new("col", &start, (&start + 4).min(cols));
            body.repeat(header, |block, col| {
                let at = At { col: draft.variable(col.clone(), cols), ..first };
                points.give_accumulators(at, &[sums.lane(col - start)]);
                points.store(block, &[at], |_| true);
            });
        }
        draft.function(format_args!("{name}({PARAMETERS}, sums: vec4f)"), &body, None);
    }

    /// Declares `name(batch, row, col, product)`, which gives one element. Accumulator 0 is `product`.
    pub fn element(&self, draft: &Draft, name: &str) {
        let (first, mut body) = (self.start(draft).0, Block::default());
        let at = At { col: draft.parameter("col", self.map.cols), ..first };
        let mut points = Points::new(draft, &self.map);
        points.give_accumulators(at, &[Term::given("product", Type::F32)]);
        let result = points.result(&mut body, at);
        let signature = format_args!("{name}(batch: i32, row: i32, col: i32, product: f32)");
        draft.function(signature, &body, Some(result));
    }
}

fn variables([count, rows, cols]: [Expr; 3]) -> [Expr; 3] {
    [Expr::var(Var::Batch, count), Expr::var(Var::Row, rows), Expr::var(Var::Col, cols)]
}
