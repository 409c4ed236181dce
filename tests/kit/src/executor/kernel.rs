//! One call of one kernel, a row at a time.

use tensorweld_ir::graph::{Graph, Node, Op};
use tensorweld_ir::interpret::{Elements, evaluate};
use tensorweld_ir::kernel::{
    Access, Attention, AttentionGradients, Kernel, Scalar, Skeleton, Store, Strided, Value, ValueId,
};
use tensorweld_ir::scalar::uniform;
use tensorweld_ir::{Atom, DType, Expr, Literal, Site, Var};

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
struct Row {
    index: i64,
    cols: i64,
    values: Vec<Elements>,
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
            Skeleton::Attention(attention) => self.attention(attention, None),
            Skeleton::AttentionBackward(attention, rest) => self.attention(attention, Some(rest)),
            _ => return self.points(),
        }
        true
    }

    fn points(&mut self) -> bool {
        let kernel = self.kernel;
        let [rows, cols, strips] =
            [kernel.rows, kernel.cols, kernel.strips].map(|e| self.sizes.eval(e));
        let is_by_rows = matches!(kernel.skeleton, Skeleton::Row { .. });
        let varies = kernel.varies_with(Var::Col);
        let mut sums = vec![vec![0.0; (strips * cols) as usize]; kernel.stores.len()];
        let mut is_sound = true;
        for index in (0..rows).filter(|_| cols > 0 || is_by_rows) {
            let mut row = Row { index, cols, values: Vec::new() };
            for (value, &varies) in kernel.body.iter().zip(&varies) {
                let cols = 0..if varies { cols } else { 1 };
                let elements = cols.map(|col| self.value(value, &row, col)).collect();
                row.values.push(elements);
            }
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
                            sums[(index % strips * cols + col) as usize] +=
                                f64::from(value.as_f32());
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

    fn worker(&self, row: &Row, col: i64) -> Worker {
        let is_by_rows = matches!(self.kernel.skeleton, Skeleton::Row { .. });
        (self.number, row.index, if is_by_rows { 0 } else { col })
    }

    /// Stands for the skeleton, which no point is ordered with.
    fn anyone(&self) -> Worker {
        (self.number, -1, -1)
    }

    fn store(&mut self, buffer: usize, at: i64, value: Literal, worker: Worker) {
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

    fn eval(&self, e: Expr, row: &Row, col: i64) -> i64 {
        e.eval(&|atom| match atom {
            Atom::Size { name, .. } => self.sizes.get(name.0),
            Atom::Var(Var::Row, _) => row.index,
            Atom::Var(Var::Col, _) => col,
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
            Scalar::Accumulator(number) => {
                Literal::of(self.accumulator(*number, row.index, col), DType::F32)
            }
            Scalar::Shifted(..) => unreachable!("the toy targets have no window of rows"),
            Scalar::RowReduce(op, x) => (0..row.cols).fold(op.identity(dtype), |all, col| {
                op.combiner().apply(all, row.get(*x, col), dtype)
            }),
        }
    }

    fn address(&self, tensor: &Strided, batch: i64, at: &[i64]) -> i64 {
        let leaf =
            |atom| if let Atom::Size { name, .. } = atom { self.sizes.get(name.0) } else { batch };
        let steps =
            at.iter().zip(&tensor.strides).map(|(at, &stride)| at * self.sizes.eval(stride));
        tensor.offset.eval(&leaf) + steps.sum::<i64>()
    }

    fn element(&mut self, tensor: &Strided, batch: i64, at: &[i64]) -> Literal {
        let at = self.address(tensor, batch, at);
        self.memory.load(self.pointers[tensor.buffer], at, self.anyone())
    }

    fn last_value(&mut self, map: &Kernel, index: i64, col: i64) -> Literal {
        let mut row = Row { index, cols: 1, values: Vec::new() };
        for value in &map.body {
            let element = self.value(value, &row, col);
            row.values.push(vec![element]);
        }
        row.get(map.body.len() as ValueId - 1, col)
    }

    fn accumulator(&mut self, which: usize, row: i64, col: i64) -> f64 {
        let number = |x: Literal| f64::from(x.as_f32());
        match &self.kernel.skeleton {
            Skeleton::Matmul(matmul) => {
                let product = matmul.product;
                let [batches, m, k] =
                    [product.batch, product.m, product.k].map(|e| self.sizes.eval(e));
                let (split, batch) = (row / m / batches, row / m % batches);
                let addends = matmul.addends.iter().map(|x| (&x.a, &x.b, self.sizes.eval(x.k)));
                let b = [Some(&matmul.b), matmul.twin.as_ref()][which].expect("there is a twin");
                let products: Vec<_> = [(&matmul.a, b, k)].into_iter().chain(addends).collect();
                let (mut sum, unpacker) = (0.0, self.kernel.unpacker());
                for (a, b, k) in products {
                    for k in (split..k).step_by(product.splits as usize) {
                        let right = match &unpacker {
                            Some(map) if b.strides[0] == Expr::ONE => self.last_value(map, col, k),
                            Some(map) => self.last_value(map, k, col),
                            None => self.element(b, batch, &[k, col]),
                        };
                        sum += number(self.element(a, batch, &[row % m, k])) * number(right);
                    }
                }
                sum
            }
            Skeleton::Scatter(scatter) => {
                let [slots, count] = [scatter.slots, scatter.count].map(|e| self.sizes.eval(e));
                (0..count).fold(0.0, |sum, i| {
                    let is_hit =
                        self.element(&scatter.index, row / slots, &[i]).as_i64() == row % slots;
                    if is_hit {
                        sum + number(self.element(&scatter.source, row / slots, &[i, col]))
                    } else {
                        sum
                    }
                })
            }
            _ => panic!("{} has no accumulator", self.kernel.name),
        }
    }

    /// Hands the operands to the reference interpreter, and scatters its results.
    fn attention(&mut self, attention: &Attention, gradients: Option<&AttentionGradients>) {
        let Attention { shape, q, k, v, out, lse, .. } = attention;
        let [batch, queries, keys] =
            [shape.batch, shape.queries, shape.keys].map(|e| self.sizes.eval(e));
        let (own, other) = (
            [batch, shape.heads, queries, shape.width],
            [batch, shape.kv_heads, keys, shape.width],
        );
        let strides = [shape.heads * queries, queries, 1, 0].map(Expr::from).into();
        let lse = (
            &Strided { buffer: *lse, offset: Expr::ZERO, strides },
            [batch, shape.heads, queries, 1],
        );
        let (causal, scale) = (shape.causal, shape.scale);
        let mut operands = vec![(q, own), (k, other), (v, other)];
        let (op, results) = match gradients {
            None => (Op::Attention { causal, scale }, vec![(out, own), lse]),
            Some(AttentionGradients { d_out, dq, dk, dv, .. }) => {
                operands.extend([(out, own), lse, (d_out, own)]);
                (Op::AttentionGrad { causal, scale }, vec![(dq, own), (dk, other), (dv, other)])
            }
        };

        let node = |op, inputs, sizes: [i64; 4]| Node {
            op,
            inputs,
            dtype: shape.dtype,
            shape: sizes.map(Expr::from).into(),
            site: Site(0),
        };
        let (mut graph, mut inputs, count) = (Graph::default(), Vec::new(), operands.len());
        for (number, &(tensor, sizes)) in operands.iter().enumerate() {
            graph.nodes.push(node(Op::Input(number), Vec::new(), sizes));
            inputs.push(coordinates(sizes).map(|at| self.element(tensor, 0, &at)).collect());
        }
        graph.nodes.push(node(op, (0..count).collect(), own));
        graph.nodes.extend(
            (1..results.len()).map(|at| node(Op::Extra(at - 1), vec![count], results[at].1)),
        );
        graph.outputs = (count..graph.nodes.len()).collect();
        let values = evaluate(&graph, &|_| 0, &inputs, &mut []).expect("attention checks nothing");
        for ((tensor, sizes), elements) in results.into_iter().zip(values) {
            for (at, element) in coordinates(sizes).zip(elements) {
                self.store(
                    tensor.buffer,
                    self.address(tensor, 0, &at),
                    element,
                    (self.number, -2, -2),
                );
            }
        }
    }
}

fn coordinates([a, b, c, d]: [i64; 4]) -> impl Iterator<Item = [i64; 4]> {
    (0..a * b * c * d).map(move |at| [at / (b * c * d), at / (c * d) % b, at / d % c, at % d])
}
