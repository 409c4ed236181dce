//! Records [window operations](Window), and their gradients, which are more of them.

use crate::autodiff::{or_zeros, pull};
use crate::graph::{Op, Region, Window};
use crate::record::{Outcome, emit_results};
use crate::window::{Domain, WindowAxis, WindowReduction};
use crate::{DType, Expr, Tensor};

/// Windows over tensors `[batch, positions.., channels]`.
pub(crate) struct Stencil {
    pub batch: Expr,
    pub axes: Vec<WindowAxis>,
    pub channels: Expr,
}

impl Stencil {
    /// The f32 sums of the terms that fall on each position of `result`. `term` is given the
    /// operands' elements and the tap's number.
    pub fn sum(
        &self,
        operands: &[(Domain, Tensor)],
        result: Domain,
        term: impl FnOnce(&[Tensor], Tensor) -> Outcome,
    ) -> Outcome {
        Ok(self.emit(operands, result, WindowReduction::Sum, term)?[0])
    }

    /// Each window's largest element, as an f32 or an i64.
    pub fn largest(&self, x: Tensor) -> Outcome {
        let wide = if x.dtype().is_float() { DType::F32 } else { DType::I64 };
        let term = |elements: &[Tensor], _| Ok(elements[0].to_dtype(wide));
        Ok(self.emit(&[(Domain::Inputs, x)], Domain::Windows, WindowReduction::ArgMax, term)?[0])
    }

    fn emit(
        &self,
        operands: &[(Domain, Tensor)],
        result: Domain,
        reduction: WindowReduction,
        term: impl FnOnce(&[Tensor], Tensor) -> Outcome,
    ) -> Outcome<Vec<Tensor>> {
        let count = operands.len();
        let dtypes = Vec::from_iter(operands.iter().map(|(_, x)| x.dtype()).chain([DType::I32]));
        let mut term = Region::record(&dtypes, |all| Ok(vec![term(&all[..count], all[count])?]))?;
        let read = term.drop_unread(count).into_iter().map(|number| operands[number]);
        let (domains, tensors): (Vec<Domain>, Vec<Tensor>) = read.unzip();

        let batch = if result == Domain::Taps { Expr::ONE } else { self.batch };
        let lengths = self.axes.iter().map(|axis| axis.length(result));
        let shape = Vec::from_iter([batch].into_iter().chain(lengths).chain([self.channels]));
        let mut layouts = vec![(term.0.nodes[term.0.outputs[0]].dtype, shape.clone())];
        layouts.extend((reduction == WindowReduction::ArgMax).then_some((DType::I32, shape)));
        let (batch, axes) = (self.batch, self.axes.clone());
        let window = Window { batch, axes, operands: domains, result, term, reduction, splits: 1 };
        Ok(emit_results(Op::Window(window.into()), &tensors, &layouts)?.1)
    }
}

impl Window {
    /// The operands' gradients, from that of the first of `results`.
    pub(crate) fn gradients(
        &self,
        operands: &[Tensor],
        results: &[Tensor],
        gradient: Tensor,
    ) -> Outcome<Vec<Option<Tensor>>> {
        let channels = gradient.size(-1).expr();
        let stencil = Stencil { batch: self.batch, axes: self.axes.clone(), channels };
        // As with a product, the result's gradient is read in the operands' type.
        let floats = operands.iter().map(|x| x.dtype()).filter(|dtype| dtype.is_float());
        let gradient = gradient.to_dtype(floats.reduce(DType::promote).unwrap_or(DType::F32));
        let taps = self.axes.iter().fold(1, |count: i64, axis| count.saturating_mul(axis.taps));
        let narrow = if taps <= i8::MAX.into() { DType::I8 } else { DType::I32 };
        let chosen = results.get(1).map(|tap| tap.to_dtype(narrow));

        let own = self.operands.iter().copied().zip(operands.iter().copied());
        let further = [gradient].into_iter().chain(chosen).map(|x| (self.result, x));
        let (all, count) = (Vec::from_iter(own.chain(further)), operands.len());
        let of_operand = |number: usize| {
            let term = |elements: &[Tensor], tap: Tensor| {
                // Differentiating in f32 keeps each term from being rounded before it is added.
                let wide = Vec::from_iter(elements.iter().map(|x| widened(*x)));
                let term = self.term.widened().apply(&[&wide[..count], &[tap]].concat())?[0];
                let wanted = &wide[number..=number];
                let flow = or_zeros(pull(&[(term, wide[count])], wanted)?, wanted)[0];
                Ok(elements
                    .get(count + 1)
                    .map_or(flow, |chosen| chosen.eq(tap).where_cond(flow, 0.0)))
            };
            let dtype = operands[number].dtype();
            let sum = || Ok(stencil.sum(&all, self.operands[number], term)?.to_dtype(dtype));
            dtype.is_float().then(sum).transpose()
        };
        (0..count).map(of_operand).collect()
    }
}

fn widened(x: Tensor) -> Tensor {
    if x.dtype().is_float() { x.to_dtype(DType::F32) } else { x }
}

impl Region {
    /// The same function with every float an f32.
    fn widened(&self) -> Region {
        let mut wide = self.clone();
        for node in wide.0.nodes.iter_mut().filter(|node| node.dtype.is_float()) {
            node.dtype = DType::F32;
        }
        wide
    }
}
