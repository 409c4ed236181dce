//! The skeleton of a group's kernel, with its operands bound.

use super::body::Builder;
use crate::analysis::{Lines, attention_shape, follow, has_quantised_rows};
use crate::fuse::Kind;
use crate::graph::{NodeId, Op};
use crate::kernel::{
    Attention, AttentionGradients, AttentionShape, Join, Parts, Scan, Scatter, ScatterShape,
    Skeleton, SparseCall, SparseShape, Strided, Unpacked, Window,
};
use crate::{DType, Expr};

impl Builder<'_> {
    /// It must be the first thing that is built.
    pub(super) fn skeleton(&mut self) -> Skeleton {
        let anchor = match self.space().kind {
            Kind::Map => return Skeleton::Map,
            Kind::Row(lines) => return Skeleton::Row { across: lines.is_across() },
            Kind::Matvec(product) => return Skeleton::Matvec { vectors: product.m },
            Kind::Scan(anchor, lines) => return Skeleton::Scan(self.scan(anchor, lines)),
            Kind::Epilogue(anchor) | Kind::Alone(anchor) => anchor,
        };
        let (laid, node) = (&self.fused.laid, self.fused.node(anchor));
        if let Some(shape) = attention_shape(&laid.graph, anchor) {
            return self.attention(anchor, shape);
        }
        match &node.op {
            Op::Matmul { .. } | Op::GroupedMatmul { .. } => {
                let mut matmul = laid.matmul(anchor, &self.fused.paired(self.group), &mut |id| {
                    self.bind_node(id, false)
                });
                if laid.unpacks(anchor) {
                    let flat = matmul.unpacked_at();
                    let values = self.apart(|builder| _ = builder.value(node.inputs[1], flat));
                    let is_by_rows = matmul.b.strides[0] == Expr::ONE;
                    let (right, k) = (node.inputs[1], matmul.product.k);
                    let stored = is_by_rows.then(|| self.stored_rows(right, flat, k)).flatten();
                    let rounded = has_quantised_rows(&laid.graph, anchor).then(|| {
                        let (cast, flat) = follow(&laid.graph, right, flat);
                        self.stored_rows(self.fused.node(cast).inputs[0], flat, k)
                    });
                    let rounded = rounded.flatten().filter(|_| is_by_rows);
                    matmul.unpacked = Some(Unpacked { values, stored, rounded });
                }
                Skeleton::Matmul(matmul)
            }
            &Op::Scatter { op, scratch } => {
                let [batch, slots, cols] = [0, 1, 2].map(|axis| node.shape[axis]);
                let count = self.fused.node(node.inputs[1]).shape[1];
                let shape = ScatterShape { batch, slots, count, cols };
                let source = self.as_float(|own| own.value(node.inputs[0], shape.point()));
                let index = self.operand_of(anchor, 1);
                let starts = (node.inputs.len() > 2).then(|| self.operand_of(anchor, 2));
                let scratch = (scratch != Expr::ZERO).then(|| self.scratch(DType::F32, scratch));
                Skeleton::Scatter(Scatter { op, shape, index, source, starts, scratch })
            }
            &Op::Sparse { op, scratch } => {
                let [first, result] = [node.inputs[0], anchor + 1].map(|id| self.fused.node(id));
                let (rows, length, count) = (first.shape[0], first.shape[1], result.shape[1]);
                Skeleton::Sparse(SparseCall {
                    shape: SparseShape { op, dtype: first.dtype, rows, length, count },
                    operands: (0..op.operands())
                        .map(|at| self.operand_of(anchor, at).buffer)
                        .collect(),
                    result: self.operand_of(anchor, op.operands()).buffer,
                    scratch: (scratch != Expr::ZERO).then(|| self.scratch(DType::I32, scratch)),
                })
            }
            Op::Window(window) => Skeleton::Window(Window {
                batch: window.batch,
                axes: window.axes.clone(),
                operands: (window.operands.iter().enumerate())
                    .map(|(number, &domain)| (domain, self.operand_of(anchor, number)))
                    .collect(),
                result: window.result,
                term: self.function(&window.term).values,
                reduction: window.reduction,
                splits: window.splits,
            }),
            Op::Foreign(kernel) => {
                let count = kernel.inputs.len() + kernel.results.len();
                Skeleton::Foreign(
                    kernel.clone(),
                    (0..count).map(|number| self.operand_of(anchor, number).buffer).collect(),
                )
            }
            Op::AllReduce => {
                self.loads.entry(node.inputs[0]).or_default();
                self.bind_node(anchor, true);
                Skeleton::AllReduce
            }
            _ => Skeleton::Map,
        }
    }

    fn scan(&mut self, anchor: NodeId, lines: Lines) -> Scan {
        let node = self.fused.node(anchor);
        let Op::PrefixScan(scan) = &node.op else { unreachable!("%{anchor} anchors a scan") };
        let step = self.function(&scan.step);
        let join = scan.join.as_ref().map(|join| Join {
            identity: join.identity.clone(),
            combine: self.function(&join.combine),
        });
        self.sites.insert(node.site.0);
        let (first, operands) = node.inputs.split_at(scan.carries);
        let [first, operands] = [(first, lines.row()), (operands, self.point)]
            .map(|(inputs, flat)| inputs.iter().map(|&input| self.value(input, flat)).collect());
        let parts = (scan.parts > 1).then(|| {
            let dtype = self.fused.node(node.inputs[0]).dtype;
            let dtype = if dtype.is_float() { DType::F32 } else { dtype };
            let count = lines.count() * scan.parts * scan.carries as i64;
            Parts { most: scan.parts, totals: self.scratch(dtype, count) }
        });
        Scan { across: lines.is_across(), first, operands, step, join, parts }
    }

    /// An input of the operation, or after those a result.
    fn operand_of(&mut self, anchor: NodeId, number: usize) -> Strided {
        let is_result = number >= self.fused.node(anchor).inputs.len();
        self.fused.laid.strided(anchor, number, &mut |id| self.bind_node(id, is_result))
    }

    fn attention(&mut self, anchor: NodeId, shape: AttentionShape) -> Skeleton {
        let node = self.fused.node(anchor);
        let (Op::Attention(op) | Op::AttentionGrad(op)) = &node.op else {
            unreachable!("it has a shape")
        };
        let numbers = op.operands(&Vec::from_iter(0..node.inputs.len()));
        let first_result = node.inputs.len();
        let [q, k, v] =
            [numbers.q, numbers.k, numbers.v].map(|number| self.operand_of(anchor, number));
        let limit = numbers.limit.map(|number| self.operand_of(anchor, number));
        let forward =
            numbers.forward.map_or([first_result, first_result + 1], |own| [own.out, own.lse]);
        let [out, lse] = forward.map(|number| self.operand_of(anchor, number));
        let modifiers = self.modifiers(op, &node.inputs);
        let attention = Attention { shape, q, k, v, out, lse: lse.buffer, limit, modifiers };
        let Some(forward) = numbers.forward else { return Skeleton::Attention(attention) };

        let numbers = [forward.d_out, first_result, first_result + 1, first_result + 2];
        let [d_out, dq, dk, dv] = numbers.map(|number| self.operand_of(anchor, number));
        let heads = self.fused.node(anchor + 2).shape[1].at_bounds();
        let sums = self.fused.node(node.inputs[forward.lse]);
        let scratch = self.scratch(sums.dtype, sums.count());
        let d_scores = op.gives_scores.then(|| self.operand_of(anchor, first_result + 3).buffer);
        Skeleton::AttentionBackward(
            attention,
            Box::new(AttentionGradients { d_out, dq, dk, dv, heads, scratch, d_scores }),
        )
    }
}
