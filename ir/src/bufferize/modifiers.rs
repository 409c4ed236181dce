//! The scalar code that attention's skeleton inlines.

use super::body::Builder;
use crate::analysis::modifier_point;
use crate::graph::{Attention, Graph, Modifier, NodeId, Op, Region};
use crate::kernel::{Scalar, Value, ValueId};
use crate::{BinaryOp, DType, Expr, Literal};

impl Builder<'_> {
    pub(super) fn modifiers(
        &mut self,
        op: &Attention,
        inputs: &[NodeId],
    ) -> Vec<(Modifier, Vec<Value>)> {
        let operands = op.operands(inputs);
        let captured = Vec::from_iter(operands.all(Modifier::Score));
        let slope = op.score.as_ref().filter(|_| operands.forward.is_some()).and_then(|score| {
            let slopes = score.slopes(1 + captured.len()).0;
            let first = Graph { outputs: vec![slopes.outputs[0]], ..slopes }.pruned();
            (first.nodes[first.outputs[0]].op != Op::Const(Literal::Float(1.0)))
                .then_some(Region(first))
        });
        let mut modifiers = Vec::new();
        for (kind, region) in [(Modifier::Score, &op.score), (Modifier::Slope, &slope)] {
            let Some(region) = region else { continue };
            let mut argument = |builder: &mut Self, number: usize, _| match number.checked_sub(1) {
                Some(number) => builder.element(captured[number]),
                None => {
                    let product = builder.push(Scalar::Accumulator(0), DType::F32);
                    let scale = builder.push(Scalar::Const(op.scale), DType::F32);
                    builder.push(Scalar::Binary(BinaryOp::Mul, product, scale), DType::F32)
                }
            };
            modifiers.push((kind, self.as_float(|own| own.inline(region, &mut argument)[0])));
        }
        for &(kind, id) in operands.modifiers.iter().filter(|own| own.0 != Modifier::Score) {
            modifiers.push((kind, self.as_float(|builder| builder.element(id))));
        }
        modifiers
    }

    fn element(&mut self, id: NodeId) -> ValueId {
        self.value(id, modifier_point(&self.fused.node(id).shape))
    }

    /// What `build` makes, as a body of its own whose last value is that in f32.
    pub(super) fn as_float(&mut self, build: impl FnOnce(&mut Self) -> ValueId) -> Vec<Value> {
        let mut values = self.apart(|builder| {
            let value = build(builder);
            builder.body.push(Value { op: Scalar::Cast(value), dtype: DType::F32 });
        });
        fold_indices(&mut values);
        values
    }
}

/// Makes sums and differences of positions index expressions, which a GPU computes in 32 bits.
fn fold_indices(values: &mut [Value]) {
    const LARGEST: i64 = 1 << 24;
    for id in 0..values.len() {
        let Scalar::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), a, b) = values[id].op else {
            continue;
        };
        let index = |id: ValueId| match values[id as usize] {
            Value { op: Scalar::Index(e), .. } => Some(e),
            Value { op: Scalar::Const(Literal::Int(n @ 0..LARGEST)), dtype: DType::I64 } => {
                Some(Expr::from(n))
            }
            _ => None,
        };
        if let (Some(a), Some(b)) = (index(a), index(b)) {
            values[id].op = Scalar::Index(if op == BinaryOp::Add { a + b } else { a - b });
        }
    }
}
