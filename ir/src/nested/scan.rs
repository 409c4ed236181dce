//! Loops that are not unrolled. The gradient is a second loop, run backwards, that recomputes each
//! turn from the carries that the first one kept, and from its products if those are as small.

use std::cell::OnceCell;
use std::rc::Rc;

use super::body::{Body, keep_for_checks};
use crate::autodiff::{or_zeros, with_joint_rule};
use crate::graph::{Loop, Op};
use crate::record::{Outcome, emit_results, mistake, try_attempt};
use crate::tensor::{flattened, refilled};
use crate::{DType, Expr, Tensor, Tensors};

/// A recurrence over the first axis of `xs`, whose length may be a run-time size.
///
/// `body` maps the carry and one slice of `xs` to the next carry and a result. `scan` gives the
/// last carry, and the results stacked along a new first axis. Each of the three is a tensor, or a
/// tuple, array or `Vec` of them. The body is compiled once however long the loop is. It may read
/// state but not `set` it. Where a carry's elements do not depend on each other, the loop is one
/// kernel. If it is also linear in them, its steps are regrouped, which rounds differently.
pub fn scan<C: Tensors, X: Tensors, Y: Tensors>(
    carry: C,
    xs: X,
    body: impl FnOnce(C, X) -> (C, Y),
) -> (C, Y) {
    run("scan", false, carry, xs, body)
}

/// [`scan`] under another name, and perhaps from the last slice to the first.
pub(crate) fn run<C: Tensors, X: Tensors, Y: Tensors>(
    name: &'static str,
    reverse: bool,
    carry: C,
    xs: X,
    turn: impl FnOnce(C, X) -> (C, Y),
) -> (C, Y) {
    let open = try_attempt(name, || Recurrence::open(flattened(&carry), flattened(&xs), reverse));
    let (carries, slices) = open.as_ref().map(Recurrence::stand_ins).unwrap_or_default();
    let number = slices.last().copied().zip(open.as_ref().map(|own| own.length));
    let (next, ys) = Body::record(open.as_ref().map(|own| &own.body), number, || {
        turn(refilled(carry.clone(), carries), refilled(xs, slices))
    });
    let results =
        open.and_then(|own| try_attempt(name, || own.close(flattened(&next), flattened(&ys))));
    let mut results = results.unwrap_or_default().into_iter();
    (refilled(carry, results.by_ref()), refilled(ys, results))
}

/// A loop for a pass to make, so with no gradient. `turn` is given the carries and its number, and gives the
/// next carry if there is one. The result is the last of those, or else all that the turns gave.
#[cfg(feature = "compiler")]
pub(crate) fn bare_loop(
    first: Vec<Tensor>,
    length: Expr,
    turn: impl FnOnce(&[Tensor], Tensor) -> Outcome,
) -> Outcome {
    let carries = first.len();
    let mut open = Body::open([first, vec![Tensor::arange(length)]].concat(), carries)?;
    let output = turn(&open.placeholders[..carries], open.placeholders[carries])?;
    let own =
        Loop { body: open.close(vec![output])?, length, reverse: false, carries, sequences: 1 };
    Ok(own.emit(&open.operands, |count, _| count)?.1[0])
}

/// A loop whose body is being recorded, or has been.
struct Recurrence {
    length: Expr,
    reverse: bool,
    carries: usize,
    /// Its placeholders are the carries and the slices, with the turn's number last. Its outputs are
    /// the next carries, the results, the carries as they came in, and then its kept products.
    body: Body,
}

impl Recurrence {
    fn open(
        carries: Vec<Tensor>,
        mut sequences: Vec<Tensor>,
        reverse: bool,
    ) -> Outcome<Recurrence> {
        let shapes = sequences.iter().map(|x| x.sizes()).collect::<Outcome<Vec<_>>>()?;
        let length = shapes.first().and_then(|shape| shape.first());
        let Some(&length) = length.filter(|_| shapes.iter().all(|s| s.first() == length)) else {
            return Err(mistake(format!("the sequences {shapes:?} have no first axis in common"))
                .help("a loop runs along axis 0; to only count steps, pass `Tensor::arange(T)`"));
        };
        sequences.push(Tensor::arange(length));
        let count = carries.len();
        Ok(Recurrence {
            length,
            reverse,
            carries: count,
            body: Body::open([carries, sequences].concat(), count)?,
        })
    }

    fn stand_ins(&self) -> (Vec<Tensor>, Vec<Tensor>) {
        let (carries, slices) = self.body.placeholders.split_at(self.carries);
        (carries.to_vec(), slices.to_vec())
    }

    /// The last carries, and then the stacked results.
    fn close(mut self, next: Vec<Tensor>, ys: Vec<Tensor>) -> Outcome<Vec<Tensor>> {
        let (carried, slices) = self.stand_ins();
        next.iter().try_for_each(|carry| carry.id().map(drop))?;
        if next.len() != carried.len() {
            let (before, after) = (carried.len(), next.len());
            return Err(mistake(format!("{before} tensors are carried in but {after} out")));
        }
        let mut outputs = Vec::new();
        for (old, new) in carried.iter().zip(next) {
            let ((dtype, shape), (own, own_shape)) = (old.layout()?, new.layout()?);
            if shape != own_shape || (dtype != own && !(dtype.is_float() && own.is_float())) {
                let change = format!("from {dtype} {shape:?} to {own} {own_shape:?}");
                return Err(mistake(format!("the body changes a carry {change}")));
            }
            outputs.push(new.to_dtype(dtype));
        }
        outputs.extend(ys.into_iter().chain(carried));
        self.body.keep_products(&outputs, self.carries)?;
        let body = self.body.close(outputs)?;
        let Recurrence { length, reverse, carries, .. } = self;
        let own = Loop { body, length, reverse, carries, sequences: slices.len() };
        let (node, mut results) = own.emit(&self.body.operands, |count, _| count)?;
        keep_for_checks(node);
        let products = results.split_off(results.len() - self.body.kept.len());
        let products = Vec::from_iter(products.into_iter().map(Tensor::detach));
        let kept = results.len() - self.carries;
        // The history has a gradient too, in a second derivative, so the rule needs its final form.
        let history = Rc::new(OnceCell::<Vec<Tensor>>::new());
        let shared = history.clone();
        let mut results =
            with_joint_rule(&results, &self.body.smooth_operands(), move |gradients| {
                let history = shared.get().map_or(&[][..], Vec::as_slice);
                Ok(self.backward(history, &products, gradients))
            })?;
        history.get_or_init(|| results.split_off(kept));
        results.truncate(kept);
        Ok(results)
    }

    /// The operands' gradients, from those of the last carries, the results and the history.
    fn backward(
        &self,
        history: &[Tensor],
        products: &[Tensor],
        given: Vec<Option<Tensor>>,
    ) -> Vec<Tensor> {
        let (carries, varying) = (self.carries, self.body.placeholders.len());
        let (operands, captured) = (&self.body.operands, self.body.captured());
        let inputs = [history, &operands[carries..varying], products].concat();
        let stacked = given[carries..].to_vec();
        let sums = Vec::from_iter(captured.iter().map(|x| x.zeros_like().to_dtype(DType::F32)));
        let last = or_zeros(given[..carries].to_vec(), operands);

        let turn = |(later, sums): (Vec<Tensor>, Vec<Tensor>), (inputs, stacked)| {
            let gradients = later.into_iter().map(Some).chain(stacked);
            let flows = try_attempt("backward", || self.body.pull_back(inputs, gradients));
            let mut flows = flows.unwrap_or_else(|| vec![Tensor::POISON; operands.len()]);
            let sums = sums.into_iter().zip(flows.split_off(varying)).map(|(a, b)| a + b).collect();
            let slices = flows.split_off(carries);
            ((flows, sums), slices)
        };
        let ((first, sums), sequences) =
            run("backward", !self.reverse, (last, sums), (inputs, stacked), turn);
        let totals = sums.iter().zip(captured).map(|(g, x)| g.to_dtype(x.dtype())).collect();
        [first, sequences, totals].concat()
    }
}

impl Loop {
    /// Records the loop, and gives its node and its results. A stacked result is a view of rows,
    /// whose length `pitch` gives from the count and type of one turn's elements.
    pub(crate) fn emit(
        self,
        operands: &[Tensor],
        pitch: impl Fn(Expr, DType) -> Expr,
    ) -> Outcome<(Tensor, Vec<Tensor>)> {
        let (length, carries) = (self.length, self.carries);
        let outputs =
            Vec::from_iter(self.body.outputs.iter().map(|&id| self.body.nodes[id].clone()));
        let layouts = outputs.iter().enumerate().map(|(number, own)| {
            let rows = || vec![length, pitch(own.count(), own.dtype)];
            (own.dtype, if number < carries { own.shape.clone() } else { rows() })
        });
        let (node, mut results) =
            emit_results(Op::Loop(self.into()), operands, &Vec::from_iter(layouts))?;
        for (rows, own) in results.iter_mut().zip(&outputs).skip(carries) {
            let shape = [&[length], &own.shape[..]].concat();
            *rows = rows.sliced(1, Expr::ZERO, own.count()).reshaped(&shape);
        }
        Ok((node, results))
    }
}
