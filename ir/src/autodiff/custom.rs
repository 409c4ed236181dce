//! Gradients that do not follow from how a value was computed.

use std::cell::RefCell;
use std::rc::Rc;

use crate::record::{Outcome, Substitution, as_template, mistake, placeholder, try_attempt, with};
use crate::tensor::flattened;
use crate::{Tensor, Tensors};

impl Tensor {
    /// This value, whose gradient goes to `operands` by `rule` and not by how it was computed.
    ///
    /// `rule` maps this value's gradient to one for each operand. A rounding that lets gradients
    /// straight through is `x.round().with_gradient(x, |gradient| gradient)`.
    pub fn with_gradient<T: Tensors>(self, operands: T, rule: impl FnOnce(Tensor) -> T) -> Tensor {
        let Some((dtype, shape)) = try_attempt("with_gradient", || self.layout()) else {
            return Tensor::POISON;
        };
        let gradient = placeholder(dtype, &shape);
        let taps = with(|recorder| recorder.taps.len());
        let (operands, flows) = (flattened(&operands), flattened(&as_template(|| rule(gradient))));
        let result = try_attempt("with_gradient", || {
            if with(|recorder| recorder.taps.len()) > taps {
                return Err(mistake("a rule is only a pattern, and has no values to tap")
                    .help("tap the result of `grad`"));
            }
            let flows = fitted(&operands, &flows)?;
            let template = gradient.id()?..with(|recorder| recorder.graph.nodes.len());
            self.with_rule(&operands, move |actual| {
                let copies =
                    Substitution::new(template.clone(), [(gradient, actual)]).apply(&flows);
                copies.unwrap_or_else(|_| vec![Tensor::POISON; flows.len()])
            })
        });
        result.unwrap_or(Tensor::POISON)
    }

    /// The same value as a node of its own, so that its gradient counts only the new uses.
    pub(crate) fn alias(self) -> Tensor {
        self.with_rule(&[self], |gradient| vec![gradient]).unwrap_or(Tensor::POISON)
    }
}

/// The gradients that a rule gave, each in its operand's type.
fn fitted(operands: &[Tensor], flows: &[Tensor]) -> Outcome<Vec<Tensor>> {
    flows.iter().try_for_each(|flow| flow.id().map(drop))?;
    if flows.len() != operands.len() {
        let counts = (flows.len(), operands.len());
        return Err(mistake(format!(
            "the rule gives {} gradients for {} operands",
            counts.0, counts.1
        )));
    }
    let fit = |(operand, flow): (&Tensor, &Tensor)| {
        let ((dtype, shape), given) = (operand.layout()?, flow.sizes()?);
        if given != shape {
            return Err(mistake(format!("an operand is {shape:?} but its gradient is {given:?}")));
        }
        Ok(flow.to_dtype(dtype))
    };
    operands.iter().zip(flows).map(fit).collect()
}

/// `results`, whose gradients go to `operands` by one rule that is given all of them at once.
pub(crate) fn with_joint_rule(
    results: &[Tensor],
    operands: &[Tensor],
    rule: impl Fn(Vec<Option<Tensor>>) -> Outcome<Vec<Tensor>> + 'static,
) -> Outcome<Vec<Tensor>> {
    // Each result's rule only notes its gradient. The hub is older, so its turn comes after theirs.
    let (count, flows) = (results.len(), operands.len());
    let noted = Rc::new(RefCell::new(vec![None; count]));
    let all = noted.clone();
    let hub = Tensor::zeros(()).with_rule(operands, move |_| {
        let gradients = all.replace(vec![None; count]);
        try_attempt("backward", || rule(gradients)).unwrap_or_else(|| vec![Tensor::POISON; flows])
    })?;
    let noting = |(place, result): (usize, &Tensor)| {
        let noted = noted.clone();
        result.with_rule(&[hub], move |gradient| {
            noted.borrow_mut()[place] = Some(gradient);
            vec![Tensor::zeros(())]
        })
    };
    results.iter().enumerate().map(noting).collect()
}
