//! Records the scalar functions of heavy operations, and applies them to whole tensors.

use super::{Outcome, emit, mistake, with};
use crate::graph::{Graph, NodeId, Op, Region};
use crate::{DType, Tensor};

impl Region {
    /// What `function` does to scalars of these types. It may use no other tensors.
    pub(crate) fn record(
        dtypes: &[DType],
        function: impl FnOnce(&[Tensor]) -> Outcome<Vec<Tensor>>,
    ) -> Outcome<Region> {
        let outer = with(std::mem::take);
        let argument = |(number, &dtype)| emit(Op::Input(number), &[], dtype, &[]);
        let results = function(&Vec::from_iter(dtypes.iter().enumerate().map(argument)));
        let inner = with(|recorder| std::mem::replace(recorder, outer));
        if let Some(first) = inner.diagnostics.into_iter().next() {
            return Err(mistake(first.message));
        }
        let outputs = results?.iter().map(|result| result.node as NodeId).collect();
        Ok(Region(Graph { outputs, ..inner.graph }.pruned()))
    }

    /// Its results at each position of `arguments`, which have one shape.
    pub(crate) fn apply(&self, arguments: &[Tensor]) -> Outcome<Vec<Tensor>> {
        let shape = arguments.first().map_or(Ok(Vec::new()), |first| first.sizes())?;
        let mut made: Vec<Tensor> = Vec::with_capacity(self.0.nodes.len());
        for node in &self.0.nodes {
            let inputs: Vec<Tensor> = node.inputs.iter().map(|&input| made[input]).collect();
            made.push(match node.op {
                Op::Input(number) => arguments[number],
                _ => emit(node.op.clone(), &inputs, node.dtype, &shape),
            });
        }
        Ok(self.0.outputs.iter().map(|&output| made[output]).collect())
    }

    /// Drops those of the first `count` arguments that it does not read, and says which are left.
    pub(crate) fn drop_unread(&mut self, count: usize) -> Vec<usize> {
        let is_read =
            |number: &usize| self.0.nodes.iter().any(|node| node.op == Op::Input(*number));
        let kept: Vec<usize> = (0..count).filter(is_read).collect();
        for node in &mut self.0.nodes {
            if let Op::Input(number) = &mut node.op {
                *number = kept.partition_point(|own| own < number) + number.saturating_sub(count);
            }
        }
        kept
    }
}
