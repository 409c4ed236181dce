//! One call of one kernel, a row at a time.

use tensorweld_ir::interpret::Elements;
use tensorweld_ir::kernel::{Access, Kernel, Scalar, Scan, Skeleton, Store, Value, ValueId};
use tensorweld_ir::scalar::uniform;
use tensorweld_ir::{Atom, DType, Expr, Literal, Var};

use super::memory::{Memory, Pointer, Worker};
use crate::Sizes;

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    /// Its place in its wave.
    pub number: usize,
    pub pointers: Vec<Pointer>,
    pub immediates: &'a [i64],
    pub sizes: &'a Sizes,
    pub memory: &'a mut Memory,
    pub is_faulty: bool,
}

/// The values of a row so far: one for each column, or one for all.
#[derive(Clone, Default)]
pub(super) struct Row {
    pub index: i64,
    pub cols: i64,
    pub batch: i64,
    /// A region's arguments.
    pub given: Vec<Literal>,
    pub values: Vec<Elements>,
}

impl Row {
    fn get(&self, value: ValueId, col: i64) -> Literal {
        match &self.values[value as usize][..] {
            [only] => *only,
            each => each[col as usize],
        }
    }
}

impl Launch<'_> {
    /// Whether every index was in range.
    pub fn run(mut self) -> bool {
        match &self.kernel.skeleton {
            Skeleton::Sparse(call) => self.sparse(call),
            Skeleton::Attention(attention) => self.attention(attention, None),
            Skeleton::AttentionBackward(attention, rest) => self.attention(attention, Some(rest)),
            _ => return self.points(),
        }
        true
    }

    /// The values of `body` at one point, with no reduction among them.
    pub(super) fn point(&mut self, body: &[Value], mut row: Row, col: i64) -> Elements {
        for value in body {
            let element = self.value(value, &row, col);
            row.values.push(vec![element]);
        }
        row.values.concat()
    }

    /// The row with the first `count` of the kernel's values.
    fn row(&mut self, mut row: Row, count: usize) -> Row {
        let kernel = self.kernel;
        if let Skeleton::Scan(scan) = &kernel.skeleton {
            return self.scanned(scan, row);
        }
        for (value, varies) in kernel.body[..count].iter().zip(kernel.varies_with(Var::Col)) {
            let cols = 0..if varies { row.cols } else { 1 };
            let elements = cols.map(|col| self.value(value, &row, col)).collect();
            row.values.push(elements);
        }
        row
    }

    /// A scan's row, whose last carries are the same in every column.
    fn scanned(&mut self, scan: &Scan, mut row: Row) -> Row {
        let kernel = self.kernel;
        let evaluated = |own: &mut Self, roots: &[ValueId], given: &[Literal], col: i64| {
            let values = vec![vec![Literal::Int(0)]; kernel.body.len()];
            let mut point = Row { index: row.index, values, ..Row::default() };
            for id in kernel.needed_for(roots.iter().copied(), |_| false) {
                point.values[id as usize][0] = match *kernel.op(id) {
                    Scalar::Accumulator(number) => given[number],
                    _ => own.value(&kernel.body[id as usize], &point, col),
                };
            }
            point.values.concat()
        };
        let pick =
            |all: Elements, ids: &[ValueId]| Vec::from_iter(ids.iter().map(|&id| all[id as usize]));
        let mut carries = pick(evaluated(self, &scan.first, &[], 0), &scan.first);
        let mut values = vec![Vec::new(); kernel.body.len()];
        for col in 0..row.cols {
            let operands = pick(evaluated(self, &scan.operands, &[], col), &scan.operands);
            let arguments = Row { given: [carries, operands].concat(), ..Row::default() };
            let results = pick(self.point(&scan.step.values, arguments, 0), &scan.step.results);
            carries = results[..scan.first.len()].to_vec();
            let point = evaluated(self, &kernel.point_roots(), &results, col);
            values.iter_mut().zip(point).for_each(|(all, value)| all.push(value));
        }
        for store in kernel.stores.iter().filter(|store| store.is_per_row()) {
            values[store.value() as usize] = vec![carries[kernel.last_carry(store.value())]];
        }
        row.values = values;
        row
    }

    fn points(&mut self) -> bool {
        let kernel = self.kernel;
        let [rows, cols, partials] =
            [kernel.rows, kernel.cols, kernel.partials].map(|e| self.sizes.eval(e));
        let vectors = match kernel.skeleton {
            Skeleton::Matvec { vectors } => self.sizes.eval(vectors),
            _ => 1,
        };
        let mut sums = vec![
            vec![0.0; (self.sizes.eval(kernel.segments) * partials * cols) as usize];
            kernel.stores.len()
        ];
        let (mut is_sound, has_work) = (true, cols > 0 || self.is_by_rows());
        for (batch, index) in
            (0..vectors * rows).filter(|_| has_work).map(|at| (at / rows, at % rows))
        {
            let row = self.row(Row { index, cols, batch, ..Row::default() }, kernel.body.len());
            for (store, sums) in kernel.stores.iter().zip(&mut sums) {
                for col in 0..if matches!(store, Store::Row { .. }) { 1 } else { cols } {
                    let value = row.get(store.value(), col);
                    match *store {
                        Store::Point { buffer, offset, .. } | Store::Row { buffer, offset, .. } => {
                            self.store(
                                buffer,
                                self.eval(offset, &row, col),
                                value,
                                self.worker(&row, col),
                            );
                        }
                        Store::ColumnSum { .. } => {
                            let segment = index / self.sizes.eval(kernel.segment_rows());
                            sums[((segment * partials + index % partials) * cols + col)
                                as usize] += f64::from(value.as_f32());
                        }
                        Store::Check { bound, .. } => {
                            is_sound &= (0..self.sizes.eval(bound)).contains(&value.as_i64());
                        }
                    }
                }
            }
        }
        for (store, sums) in kernel.stores.iter().zip(sums) {
            let Store::ColumnSum { buffer, .. } = *store else { continue };
            for (at, sum) in (0..).zip(sums) {
                self.store(buffer, at, Literal::of(sum, DType::F32), self.anyone());
            }
        }
        is_sound
    }

    fn is_by_rows(&self) -> bool {
        matches!(
            self.kernel.skeleton,
            Skeleton::Row { .. } | Skeleton::Matvec { .. } | Skeleton::Scan(_)
        )
    }

    fn worker(&self, row: &Row, col: i64) -> Worker {
        (self.number, row.index, if self.is_by_rows() { row.batch } else { col })
    }

    /// Stands for the skeleton, which no point is ordered with.
    pub(super) fn anyone(&self) -> Worker {
        (self.number, -1, -1)
    }

    pub(super) fn store(&mut self, buffer: usize, at: i64, value: Literal, worker: Worker) {
        let access = self.kernel.bindings[buffer].access;
        assert_ne!(
            access,
            Access::Read,
            "{} writes a binding that it may only read",
            self.kernel.name
        );
        if !(access == Access::WriteState && self.is_faulty) {
            self.memory.store(self.pointers[buffer], at, value, worker);
        }
    }

    pub(super) fn eval(&self, e: Expr, row: &Row, col: i64) -> i64 {
        e.eval(&|atom| match atom {
            Atom::Size { name, .. } => self.sizes.get(name.0),
            Atom::Var(Var::Row, _) => row.index,
            Atom::Var(Var::Col, _) => col,
            Atom::Var(Var::Batch, _) => row.batch,
            Atom::Var(Var::Value(value), _) => row.get(value, col).as_i64(),
            _ => panic!("a body cannot use {atom:?}"),
        })
    }

    fn value(&mut self, Value { op, dtype }: &Value, row: &Row, col: i64) -> Literal {
        let (dtype, get) = (*dtype, |value: &ValueId| row.get(*value, col));
        let holds = |guard: &[Expr]| guard.iter().all(|&e| self.eval(e, row, col) >= 0);
        match op {
            Scalar::Const(literal) => *literal,
            Scalar::Immediate(number) => Literal::Int(self.immediates[*number]),
            Scalar::Index(e) => Literal::Int(self.eval(*e, row, col)),
            Scalar::Holds(guard) => Literal::Int(holds(guard).into()),
            Scalar::Load { guard, .. } if !holds(guard) => Literal::of(0.0, dtype),
            Scalar::Load { buffer, offset, .. } => {
                let (at, worker) = (self.eval(*offset, row, col), self.worker(row, col));
                self.memory.load(self.pointers[*buffer], at, worker)
            }
            Scalar::Position { index, extent } => {
                Literal::Int(get(index).as_i64().min(self.sizes.eval(*extent) - 1).max(0))
            }
            Scalar::Unary(op, x) => op.apply(get(x), dtype),
            Scalar::Binary(op, a, b) => op.apply(get(a), get(b), dtype),
            Scalar::MulAdd(a, b, c) => {
                Literal::Float(get(a).as_f32().mul_add(get(b).as_f32(), get(c).as_f32()))
            }
            Scalar::Select(holds, a, b) => get(if get(holds).as_i64() != 0 { a } else { b }),
            Scalar::Cast(x) => get(x).cast(dtype),
            Scalar::Random(key, stream, counter) => Literal::Float(uniform(
                get(key).as_i64(),
                get(stream).as_i64(),
                get(counter).as_i64(),
            )),
            Scalar::Field { byte, shift, bits, bias } => {
                let code = get(byte).as_i64() >> self.eval(*shift, row, col) & ((1 << bits) - 1);
                Literal::Float((code - i64::from(*bias)) as f32)
            }
            Scalar::Accumulator(number) => self.accumulator(*number, row.index, col).cast(dtype),
            Scalar::Argument(number) => row.given[*number],
            Scalar::Shifted(x, rows)
                if (0..self.sizes.eval(self.kernel.rows)).contains(&(row.index + rows)) =>
            {
                let other = Row { index: row.index + rows, cols: row.cols, ..Row::default() };
                self.row(other, *x as usize + 1).get(*x, col)
            }
            Scalar::Shifted(..) => Literal::of(f64::NAN, dtype),
            Scalar::Dot { matrix, vector, .. } => {
                let factor = |value, col| f64::from(row.get(value, col).as_f32());
                let terms = (0..row.cols).map(|col| factor(*matrix, col) * factor(*vector, col));
                Literal::of(terms.fold(0.0, |sum, term| sum + term), dtype)
            }
            Scalar::RowReduce(op, x) => (0..row.cols).fold(op.identity(dtype), |all, col| {
                op.combiner().apply(all, row.get(*x, col), dtype)
            }),
        }
    }
}
