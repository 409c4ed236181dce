//! The functions through which a hand-written skeleton reads and writes matrices, in runs of four columns.

use tensorweld_ir::kernel::{Guard, Kernel, Scalar, Skeleton, Store, Value};
use tensorweld_ir::loops::{Block, Loop, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::draft::{Draft, given};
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

    fn exists(&self) -> Term {
        Term::all([given("row").lt(self.map.rows), given("number").lt(self.map.cols.div_ceil(4))])
    }

    /// The start of the row that a function is given.
    fn start(&self, draft: &Draft) -> At {
        let (batch, row) =
            (draft.parameter("batch", self.count), draft.parameter("row", self.map.rows));
        At { batch, row, col: Expr::ZERO }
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

    /// Declares `name(batch, row, number)`, which gives that run, with zeros beyond the matrix. It reads the
    /// nearest one there, since loads overlap only without a branch. So the matrix must not be empty.
    pub fn reader(&self, draft: &Draft, name: &str) {
        let (Kernel { rows, cols, .. }, mut body) = (&self.map, Block::default());
        let mut nearest = |name: &str, index: Term, count: Expr| {
            draft.coordinate(&mut body, name, index.min(count - 1), count)
        };
        let first = At { row: nearest("row", given("row"), *rows), ..self.start(draft) };
        let mut run = first.run(nearest("number", given("number"), cols.div_ceil(4)), 4);
        let (is_whole, places) =
            (cols.is_multiple_of(4), Vec::from_iter(run.iter().map(|at| draft.index(at.col))));
        if !is_whole && !self.is_padded(&run) {
            run.iter_mut()
                .zip(&places)
                .for_each(|(at, col)| at.col = nearest("col", col.clone(), *cols));
        }
        let (mut points, zero) = (Points::new(draft, &self.map), Term::given("0.0", Type::F32));
        let lanes = run.into_iter().zip(places).map(|(at, col)| {
            let value = points.result(&mut body, at);
            if is_whole { value } else { col.lt(*cols).select(value, &zero) }
        });
        let run = Term::call("vec4f", Vec::from_iter(lanes), RUN);
        let result = self.exists().select(run, Term::call("vec4f", [], RUN));
        draft.function(format_args!("{name}({PARAMETERS})"), &body, Some(result));
    }

    /// Declares `name(batch, row, number, sums)`, which makes the stores of that run's points, if they exist.
    pub fn writer(&self, draft: &Draft, name: &str) {
        let (first, cols) = (self.start(draft), self.map.cols);
        let number = draft.parameter("number", cols.div_ceil(4));
        let (mut body, sums) = (Block::default(), Term::given("sums", RUN));
        let mut points = Points::new(draft, &self.map);
        body.return_unless(self.exists());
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
        let (first, mut body) = (self.start(draft), Block::default());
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
