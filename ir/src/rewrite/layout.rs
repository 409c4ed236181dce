//! Rules on the order of axes.

use egg::Id;

use super::egraph::{Form, Rewriter, Rule};
use crate::graph::Op;

pub(super) const RULES: &[Rule] = &[keep_channels_last];

/// A convolution leaves an image with its channels last, and shows it in this order.
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Pointwise work on such an image is done before its axes are reordered. So a bias, a norm, a
/// residual and an activation are all in the product's epilogue, and the next one reads whole pixels.
fn keep_channels_last(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    if node.shape.len() != 4
        || !matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast)
    {
        return None;
    }
    let shown = Op::Permute(CHANNELS_FIRST.into());
    node.inputs.iter().find_map(|&input| rewriter.operand_of(input, &shown))?;
    let shape = CHANNELS_LAST.map(|axis| node.shape[axis]);
    let turned = |&input: &Id| {
        let dtype = rewriter.form(input).dtype;
        rewriter.add(Op::Permute(CHANNELS_LAST.into()), &[input], dtype, &shape)
    };
    let inputs: Vec<Id> = node.inputs.iter().map(turned).collect();
    let result = rewriter.add(node.op.clone(), &inputs, node.dtype, &shape);
    Some(rewriter.like(node, shown, &[result]))
}
