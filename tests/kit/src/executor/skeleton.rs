//! What each skeleton hands to its kernel's body.

use tensorweld_ir::graph::{self, Graph, Limit, Node, Op};
use tensorweld_ir::interpret::evaluate;
use tensorweld_ir::kernel::{
    Attention, AttentionGradients, Grouping, Groups, Matmul, Skeleton, Strided, Window,
};
use tensorweld_ir::window::{Domain, WindowReduction};
use tensorweld_ir::{Atom, DType, Expr, Literal, Site};

use super::kernel::{Launch, Row};

fn number(x: Literal) -> f64 {
    f64::from(x.as_f32())
}

impl Launch<'_> {
    fn address(&self, tensor: &Strided, batch: i64, at: &[i64]) -> i64 {
        let leaf =
            |atom| if let Atom::Size { name, .. } = atom { self.sizes.get(name.0) } else { batch };
        let steps =
            at.iter().zip(&tensor.strides).map(|(at, &stride)| at * self.sizes.eval(stride));
        tensor.offset.eval(&leaf) + steps.sum::<i64>()
    }

    pub(super) fn element(&mut self, tensor: &Strided, batch: i64, at: &[i64]) -> Literal {
        let at = self.address(tensor, batch, at);
        self.memory.load(self.pointers[tensor.buffer], at, self.anyone())
    }

    pub(super) fn accumulator(&mut self, which: usize, row: i64, col: i64) -> Literal {
        let sum = match &self.kernel.skeleton {
            Skeleton::Matmul(matmul) => self.product(matmul, which, row, col),
            Skeleton::Window(window) => return self.window(window, row, col)[which],
            Skeleton::Scatter(scatter) => self.scatter(scatter, row, col),
            _ => panic!("{} has no accumulator", self.kernel.name),
        };
        Literal::of(sum, DType::F32)
    }

    fn product(&mut self, matmul: &Matmul, which: usize, row: i64, col: i64) -> f64 {
        let product = matmul.product;
        let [batches, m, k] = [product.batch, product.m, product.k].map(|e| self.sizes.eval(e));
        let (split, batch, i) = (row / m / batches, row / m % batches, row % m);
        let b = which.checked_sub(1).map_or(&matmul.b, |number| &matmul.paired[number]);
        let mut sum = 0.0;
        let table = |groups: Groups| Strided {
            buffer: groups.table,
            offset: Expr::ZERO,
            strides: vec![Expr::ONE],
        };
        let mut entry = |groups, at: i64| self.element(&table(groups), 0, &[at]).as_i64();
        let pairs: Vec<(i64, i64)> = match matmul.groups {
            Some(own @ Groups { grouping: Grouping::Rows, matrices, .. }) => {
                let owner = entry(own, batch).max(0);
                Vec::from_iter((owner < self.sizes.eval(matrices)).then_some((batch, owner)))
            }
            Some(own) => (entry(own, batch)..entry(own, batch + 1)).map(|at| (at, at)).collect(),
            None => vec![(batch, batch)],
        };
        let (depth, n) = (k, self.sizes.eval(product.n));
        let steps = |pair| (split..depth).step_by(product.splits as usize).map(move |k| (pair, k));
        for ((batch, matrix), k) in pairs.into_iter().flat_map(steps) {
            let right = match &matmul.unpacked {
                Some(unpacked) => {
                    let (index, col) = if b.strides[0] == Expr::ONE {
                        (matrix * n + col, k)
                    } else {
                        (matrix * depth + k, col)
                    };
                    self.point(&unpacked.values, Row { index, ..Row::default() }, col)
                        [unpacked.values.len() - 1]
                }
                None => self.element(b, matrix, &[k, col]),
            };
            sum += number(self.left(matmul, batch, i, k)) * number(right);
        }
        for addend in &matmul.addends {
            for k in 0..self.sizes.eval(addend.k) {
                sum += number(self.element(&addend.a, 0, &[i, k]))
                    * number(self.element(&addend.b, 0, &[k, col]));
            }
        }
        sum
    }

    fn left(&mut self, Matmul { a, gathered, .. }: &Matmul, batch: i64, i: i64, k: i64) -> Literal {
        let Some(runs) = gathered else { return self.element(a, batch, &[i, k]) };
        let (index, along) = if a.strides[1] == Expr::ONE { (i, k) } else { (k, i) };
        let eval = |e| self.eval(e, &Row { index, batch, ..Row::default() }, along / runs.run);
        if runs.guard.iter().any(|&bound| eval(bound) < 0) {
            return Literal::Float(0.0);
        }
        self.memory.load(
            self.pointers[a.buffer],
            eval(runs.offset) + along % runs.run,
            self.anyone(),
        )
    }

    /// The element's total, and the tap that has the largest term.
    fn window(&mut self, window: &Window, row: i64, col: i64) -> [Literal; 2] {
        let lengths = |domain| {
            Vec::from_iter(window.axes.iter().map(|axis| self.sizes.eval(axis.length(domain))))
        };
        let [inputs, windows, taps, own] =
            [Domain::Inputs, Domain::Windows, Domain::Taps, window.result].map(lengths);
        let (first, place) = (row / own.iter().product::<i64>(), coordinates(row, &own));
        let count = windows.iter().product::<i64>();
        let mut terms = Vec::new();
        for tap_number in 0..taps.iter().product() {
            let tap = coordinates(tap_number, &taps);
            // Each window that might put this tap's term on the element, with its batch.
            let candidates = match window.result {
                Domain::Windows => vec![(first, place.clone())],
                Domain::Inputs => {
                    let axes = window.axes.iter().zip(place.iter().zip(&tap));
                    let own = axes.map(|(axis, (at, tap))| {
                        (at + axis.padding - tap * axis.dilation) / axis.stride
                    });
                    vec![(first, own.collect())]
                }
                Domain::Taps if tap != place => continue,
                Domain::Taps => (first..self.sizes.eval(window.batch) * count)
                    .step_by(window.splits as usize)
                    .map(|flat| (flat / count, coordinates(flat, &windows)))
                    .collect(),
            };
            for (batch, own) in candidates.into_iter().filter(|(_, own)| is_within(own, &windows)) {
                let axes = window.axes.iter().zip(own.iter().zip(&tap));
                let input = Vec::from_iter(axes.map(|(axis, (own, tap))| {
                    own * axis.stride + tap * axis.dilation - axis.padding
                }));
                let is_padding = !is_within(&input, &inputs);
                if (window.result == Domain::Inputs && input != place)
                    || (is_padding && window.reduction == WindowReduction::ArgMax)
                {
                    continue;
                }
                let operands = window.operands.iter().map(|(domain, operand)| {
                    let (batch, at) = match domain {
                        Domain::Inputs if is_padding => {
                            return Literal::of(0.0, self.pointers[operand.buffer].dtype);
                        }
                        Domain::Inputs => (batch, &input),
                        Domain::Windows => (batch, &own),
                        Domain::Taps => (0, &tap),
                    };
                    self.element(operand, 0, &[&[batch][..], at, &[col]].concat())
                });
                let given = operands.chain([Literal::Int(tap_number)]).collect();
                let values = self.point(&window.term, Row { given, ..Row::default() }, 0);
                terms.push([values[values.len() - 1], Literal::Int(tap_number)]);
            }
        }
        if window.reduction == WindowReduction::Sum {
            return [Literal::of(
                terms.iter().fold(0.0, |sum, term| sum + number(term[0])),
                DType::F32,
            ); 2];
        }
        let rank = |term: &[Literal; 2]| (number(term[0]).is_nan(), number(term[0]));
        let largest = terms
            .into_iter()
            .reduce(|best, term| if rank(&term) > rank(&best) { term } else { best });
        largest.unwrap_or([Literal::Float(f32::NEG_INFINITY), Literal::Int(-1)])
    }

    /// Hands the operands to the reference interpreter, and scatters its results.
    pub(super) fn attention(
        &mut self,
        attention: &Attention,
        gradients: Option<&AttentionGradients>,
    ) {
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
        let (causal, scale, limit) = (shape.causal, shape.scale, Limit::None);
        let op = graph::Attention {
            scale,
            tf32: false,
            causal,
            limit,
            modifiers: Vec::new(),
            score: None,
            is_strict: shape.is_strict,
            gives_scores: false,
            gives_keys: true,
        }
        .into();
        let mut operands = vec![(q, own), (k, other), (v, other)];
        let (op, results) = match gradients {
            None => (Op::Attention(op), vec![(out, own), lse]),
            Some(AttentionGradients { d_out, dq, dk, dv, .. }) => {
                operands.extend([(out, own), lse, (d_out, own)]);
                (Op::AttentionGrad(op), vec![(dq, own), (dk, other), (dv, other)])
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
            inputs.push(positions(sizes).map(|at| self.element(tensor, 0, &at)).collect());
        }
        graph.nodes.push(node(op, (0..count).collect(), own));
        graph
            .nodes
            .extend((0..results.len()).map(|at| node(Op::Result(at), vec![count], results[at].1)));
        graph.outputs = graph.results(count).collect();
        let values = evaluate(&graph, &|_| 0, &inputs, &mut []).expect("attention checks nothing");
        for ((tensor, sizes), elements) in results.into_iter().zip(values) {
            for (at, element) in positions(sizes).zip(elements) {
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

fn positions(sizes: [i64; 4]) -> impl Iterator<Item = Vec<i64>> {
    (0..sizes.iter().product()).map(move |flat| coordinates(flat, &sizes))
}

fn coordinates(flat: i64, sizes: &[i64]) -> Vec<i64> {
    (0..sizes.len())
        .map(|axis| flat / sizes[axis + 1..].iter().product::<i64>() % sizes[axis])
        .collect()
}

fn is_within(at: &[i64], sizes: &[i64]) -> bool {
    at.iter().zip(sizes).all(|(at, &size)| (0..size).contains(at))
}
