//! Checks a graph's order, types and shapes.

use super::{Graph, Grouping, Limit, Node, NodeId, Op, Region};
use crate::verify::{Verdict, ensure};
use crate::window::Domain;
use crate::{DType, Expr};

impl Graph {
    pub fn verify(&self) -> Verdict {
        for (id, node) in self.nodes.iter().enumerate() {
            ensure!(node.inputs.iter().all(|&input| input < id), "%{id} comes before an input");
            for (number, result) in self.results(id).enumerate() {
                let is_it = |own: &Node| own.op == Op::Result(number) && own.inputs == [id];
                ensure!(self.nodes.get(result).is_some_and(is_it), "%{id} lacks result {number}");
            }
            let has_value = |&input: &NodeId| self.nodes[input].op.results().is_none();
            let is_result = matches!(node.op, Op::Result(_));
            ensure!(is_result || node.inputs.iter().all(has_value), "%{id} reads no value");
            ensure!(self.fits(id), "the inputs of %{id} do not fit it");
            for (name, graph) in node.op.subgraphs() {
                graph.verify().map_err(|fault| format!("in the {name} of %{id}, {fault}"))?;
            }
        }
        ensure!(self.roots().all(|root| root < self.nodes.len()), "a root is not a node");
        Ok(())
    }

    fn fits(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let inputs: Vec<&Node> = node.inputs.iter().map(|&input| &self.nodes[input]).collect();
        let is_same = |input: &&Node| input.dtype == node.dtype && input.shape == node.shape;
        let is_f32 = node.dtype == DType::F32;
        let agrees_outside = |input: &Node, axes: &[usize]| {
            let mut pairs = input.shape.iter().zip(&node.shape).enumerate();
            input.dtype == node.dtype
                && input.shape.len() == node.shape.len()
                && pairs.all(|(axis, (a, b))| a == b || axes.contains(&axis))
        };
        match (&node.op, &inputs[..]) {
            (Op::Input(_) | Op::Read(_) | Op::Const(_), []) => true,
            (Op::Table(values), []) => node.count() == Expr::from(values.len() as i64),
            (Op::Size(_) | Op::Iota, []) => node.dtype == DType::I64,
            (Op::Random { .. }, [key]) => is_f32 && key.count() == Expr::ONE,
            (Op::Unary(_) | Op::Copy | Op::AllReduce | Op::Flip { .. }, [x]) => is_same(x),
            (Op::Binary(op), [a, b]) if op.is_comparison() => {
                a.dtype == b.dtype && a.shape == node.shape && b.shape == node.shape
            }
            (Op::Binary(_), [a, b]) => is_same(a) && is_same(b),
            (Op::Cast | Op::Check { .. }, [x]) => x.shape == node.shape,
            (Op::Select, [holds, a, b]) => {
                holds.dtype == DType::Bool && holds.shape == node.shape && is_same(a) && is_same(b)
            }
            (Op::Decode(format), parts) => {
                let wanted = format.encoding().parts(node.shape[1].at_bounds() as usize).list();
                let wanted = wanted.into_iter().map(|(dtype, cols)| (dtype, cols as i64));
                is_f32
                    && parts.iter().all(|part| part.shape[0] == node.shape[0])
                    && parts.iter().map(|part| (part.dtype, part.shape[1].at_bounds())).eq(wanted)
            }
            (Op::Reshape, [x]) => x.dtype == node.dtype && x.count() == node.count(),
            (Op::Permute(order), [x]) => {
                x.dtype == node.dtype && order.iter().map(|&axis| &x.shape[axis]).eq(&node.shape)
            }
            (Op::Broadcast, [x]) => {
                let stretched = (0..x.shape.len()).filter(|&axis| x.shape[axis] == Expr::ONE);
                agrees_outside(x, &Vec::from_iter(stretched))
            }
            (Op::Slice { axis, .. }, [x]) => agrees_outside(x, &[*axis]),
            (Op::Unfold { .. }, [x]) => x.shape.len() + 1 == node.shape.len(),
            (&Op::Concat { axis }, parts) => {
                let total = parts.iter().fold(Expr::ZERO, |sum, part| sum + part.shape[axis]);
                parts.iter().all(|part| agrees_outside(part, &[axis])) && total == node.shape[axis]
            }
            (Op::Reduce { axes, .. }, [x]) => {
                agrees_outside(x, axes) && axes.iter().all(|&axis| node.shape[axis] == Expr::ONE)
            }
            (Op::Gather, [table, index]) => {
                agrees_outside(table, &[1]) && index.shape == node.shape[..2]
            }
            (Op::Scatter { .. }, [source, index, starts @ ..]) => {
                is_f32
                    && index.shape == source.shape[..2]
                    && starts.iter().all(|own| own.shape == [node.shape[0], node.shape[1] + 1])
            }
            (&Op::Update { axis }, [whole, part, rows]) if !rows.shape.is_empty() => {
                is_same(whole)
                    && part.dtype == node.dtype
                    && part.shape == [&rows.shape, &node.shape[axis..]].concat()
            }
            (Op::Update { axis }, [whole, part, start]) => {
                is_same(whole) && agrees_outside(part, &[*axis]) && start.count() == Expr::ONE
            }
            (Op::Sparse { op, .. }, _) => {
                let rows = self.nodes[id + 1].shape[0];
                inputs.len() == op.operands()
                    && inputs.iter().all(|x| x.shape.len() == 2 && x.shape[0] == rows)
            }
            (&Op::Matmul { splits, .. }, [_, _, ..]) => inputs.chunks(2).all(|term| {
                let [a, b] = term else { return false };
                (a.dtype, a.shape[0], a.shape[2]) == (b.dtype, b.shape[0], b.shape[1])
                    && is_f32
                    && node.shape == [a.shape[0] * splits, a.shape[1], b.shape[2]]
            }),
            (Op::GroupedMatmul { grouping, .. }, [a, b, owners, starts @ ..]) => {
                let count = match (grouping, starts) {
                    (Grouping::Rows, []) if owners.shape == a.shape[..1] => a.shape[0],
                    (Grouping::Sums, [starts]) => starts.shape[0] - 1,
                    _ => return false,
                };
                (a.dtype, a.shape[2]) == (b.dtype, b.shape[1])
                    && is_f32
                    && node.shape == [count, a.shape[1], b.shape[2]]
            }
            (Op::Matvec, [vectors, matrix]) => {
                vectors.shape[1] == matrix.shape[1]
                    && node.shape == [vectors.shape[0], matrix.shape[0]]
            }
            (Op::Attention(own) | Op::AttentionGrad(own), _) => {
                let forward = if let Op::Attention(_) = node.op { 0 } else { 3 };
                let optional = usize::from(own.limit != Limit::None) + own.modifiers.len();
                inputs.len() == 3 + optional + forward && own.score.iter().all(Region::is_scalar)
            }
            (Op::Window(window), _) => {
                let fits = |(operand, &domain): (&&Node, &Domain)| {
                    let batch = if domain == Domain::Taps { Expr::ONE } else { window.batch };
                    let lengths = window.axes.iter().map(|axis| axis.length(domain));
                    let channels = self.nodes[id + 1].shape.last().copied();
                    operand.shape
                        == Vec::from_iter([batch].into_iter().chain(lengths).chain(channels))
                };
                inputs.len() == window.operands.len()
                    && inputs.iter().zip(&window.operands).all(fits)
                    && window.term.is_scalar()
            }
            (Op::PrefixScan(scan), [.., sequence]) => {
                let mut carried = sequence.shape.clone();
                carried[scan.axis] = Expr::ONE;
                let is_shaped = |(number, own): (usize, &Node)| {
                    own.shape == *if number < scan.carries { &carried } else { &sequence.shape }
                };
                let (step, results) = (&scan.step.0, &self.nodes[self.results(id)]);
                let dtypes = step.outputs.iter().map(|&output| step.nodes[output].dtype);
                inputs.len() > scan.carries
                    && inputs.iter().copied().enumerate().all(is_shaped)
                    && results.iter().enumerate().all(is_shaped)
                    && results.iter().map(|own| own.dtype).eq(dtypes)
                    && (0..scan.carries).all(|own| inputs[own].dtype == results[own].dtype)
                    && scan.step.is_scalar()
                    && scan.join.iter().all(|join| join.combine.is_scalar())
            }
            (Op::Loop(_) | Op::Call(_), _) => {
                let nodes = node.op.body().into_iter().flat_map(|body| &body.nodes);
                nodes.into_iter().all(|own| match own.op {
                    Op::Input(number) => inputs.get(number).is_some_and(|x| x.dtype == own.dtype),
                    Op::Read(_) => false,
                    _ => true,
                })
            }
            (Op::Foreign(kernel), _) => inputs.iter().map(|x| &x.dtype).eq(&kernel.inputs),
            (&Op::Result(number), [_]) => id == node.inputs[0] + 1 + number,
            (Op::PartialSums, [_]) => is_f32,
            _ => false,
        }
    }
}

impl Region {
    fn is_scalar(&self) -> bool {
        self.0.nodes.iter().all(|node| {
            node.shape.is_empty()
                && (node.op.is_elementwise() || matches!(node.op, Op::Input(_) | Op::Const(_)))
        })
    }
}
