//! Running totals and products.

use crate::autodiff::{or_zeros, pull};
use crate::graph::{Join, Op, PrefixScan, Region};
use crate::record::{Outcome, attempt, emit_results, try_attempt};
use crate::{DType, Expr, Literal, ReduceOp, Tensor};

/// An axis, and whether it is walked from its last position to its first.
#[derive(Clone, Copy)]
struct Direction {
    axis: usize,
    reverse: bool,
}

impl Tensor {
    /// The running sum along `axis`. Integers and bools give i64.
    pub fn cumsum(self, axis: i64) -> Tensor {
        attempt("cumsum", || self.widely(|x| Direction::along(x, axis)?.sums(x)))
    }

    /// The running product along `axis`. Integers and bools give i64.
    pub fn cumprod(self, axis: i64) -> Tensor {
        attempt("cumprod", || {
            self.widely(|x| {
                let direction = Direction::along(x, axis)?;
                let products = direction.scan(&[x], &[1.0], |a, b| vec![a[0] * b[0]])?[0];
                let places = Tensor::arange(x.size(axis)).along(direction.axis, x.rank())?;
                x.as_product(products, places, direction.axis, move |x| direction.products(x))
            })
        })
    }

    /// The logarithm of the running sum of exponentials along `axis`, which does not overflow.
    pub fn logcumsumexp(self, axis: i64) -> Tensor {
        self.in_f32("logcumsumexp", |x| Direction::along(x, axis)?.log_sums(x))
    }

    /// The product along `axis`.
    pub fn prod(self, axis: i64) -> Tensor {
        attempt("prod", || {
            let product = self.widely(|x| {
                let direction = Direction::along(x, axis)?;
                let product = x.reduced(ReduceOp::Product, &[direction.axis])?;
                x.as_product(product, Tensor::full((), x.size(axis)), direction.axis, move |x| {
                    Ok(direction.products(x.pad(axis, 1, 0, 1))?.narrow(axis, x.size(axis), 1))
                })
            });
            Ok(product?.squeeze(axis))
        })
    }

    /// Computes `function` in f32 or i64. Only a float goes back to its own type.
    fn widely(self, function: impl FnOnce(Tensor) -> Outcome) -> Outcome {
        match self.layout()?.0 {
            dtype if dtype.is_float() => Ok(function(self.to_dtype(DType::F32))?.to_dtype(dtype)),
            _ => function(self.to_dtype(DType::I64)),
        }
    }

    /// `products` of these factors up to `places`, with the gradient of `differentiable`.
    fn as_product(
        self,
        products: Tensor,
        places: Tensor,
        axis: usize,
        differentiable: impl Fn(Tensor) -> Outcome + 'static,
    ) -> Outcome {
        if !self.dtype().is_float() {
            return Ok(products);
        }
        // Factors are multiplied out of order, so those after a zero may overflow among themselves.
        // Only a factor that is itself infinite or NaN outweighs a zero.
        let positions = Tensor::arange(self.size(axis as i64)).along(axis, self.rank())?;
        let first = |is: Tensor| is.where_cond(positions, i64::MAX).reduced(ReduceOp::Min, &[axis]);
        let is_zero = places.ge(first(self.eq(0))?) & places.lt(first(!self.isfinite())?);
        products.masked_fill(is_zero & products.isnan(), 0.0).with_rule(&[self], move |g| {
            let factors = [self.alias()];
            let pulled =
                try_attempt("backward", || pull(&[(differentiable(factors[0])?, g)], &factors));
            pulled.map_or(vec![Tensor::POISON], |pulled| or_zeros(pulled, &factors))
        })
    }
}

impl Direction {
    fn along(x: Tensor, axis: i64) -> Outcome<Direction> {
        Ok(Direction { axis: x.axis(axis)?, reverse: false })
    }

    fn opposite(self) -> Direction {
        Direction { reverse: !self.reverse, ..self }
    }

    /// `combine` is given an earlier total of each operand, and a later one of each.
    fn scan(
        self,
        operands: &[Tensor],
        identity: &[f64],
        combine: fn(&[Tensor], &[Tensor]) -> Vec<Tensor>,
    ) -> Outcome<Vec<Tensor>> {
        let ((dtype, mut shape), count) = (operands[0].layout()?, operands.len());
        shape[self.axis] = Expr::ONE;
        let first = Vec::from_iter(identity.iter().map(|&own| Tensor::splat(own, dtype, &shape)));
        let combine = Region::record(&vec![dtype; 2 * count], |totals| {
            Ok(combine(&totals[..count], &totals[count..]))
        })?;
        let mut step = combine.clone();
        step.0.outputs.extend_from_within(..);
        let identity = identity.iter().map(|&value| Literal::of(value, dtype)).collect();
        let (Direction { axis, reverse }, join) = (self, Some(Join { identity, combine }));
        let scan = PrefixScan { axis, reverse, carries: count, step, join, parts: 1 };
        Ok(scan.emit(&first, operands)?.split_off(count))
    }

    /// At each position, the element at the one before it, or `fill`.
    fn previous(self, x: Tensor, fill: f64) -> Tensor {
        let (axis, after) = (self.axis as i64, i64::from(self.reverse));
        x.pad(axis, 1 - after, after, fill).sliced(
            self.axis,
            Expr::from(after),
            x.size(axis).expr(),
        )
    }

    fn sums(self, x: Tensor) -> Outcome {
        let sums = self.scan(&[x], &[0.0], |a, b| vec![a[0] + b[0]])?[0];
        sums.with_rule(&[x], move |g| vec![attempt("backward", || self.opposite().sums(g))])
    }

    fn log_sums(self, x: Tensor) -> Outcome {
        let sums = self.scan(&[x], &[f64::NEG_INFINITY], |a, b| vec![a[0].logaddexp(b[0])])?[0];
        sums.with_rule(&[x], move |g| {
            let share = |part: Tensor, whole: Tensor| {
                let is_nothing = part.eq(f64::NEG_INFINITY);
                (part - whole).masked_fill(is_nothing, f64::NEG_INFINITY).exp()
            };
            vec![attempt("backward", || {
                // Each sum is a share of the next, so no gain is above one.
                let sums = self.log_sums(x)?;
                let gains = share(sums, self.opposite().previous(sums, f64::INFINITY));
                Ok(share(x, sums) * self.opposite().recurrence(gains, g)?)
            })]
        })
    }

    /// The running [`absorbing_product`].
    fn products(self, x: Tensor) -> Outcome {
        let products = self.scan(&[x], &[1.0], |a, b| vec![absorbing_product(a[0], b[0])])?[0];
        products.with_rule(&[x], move |g| {
            vec![attempt("backward", || {
                Ok(absorbing_product(self.adjoint(x, g)?, self.previous(self.products(x)?, 1.0)))
            })]
        })
    }

    /// `h[i] = gains[i] * h[i - 1] + terms[i]`, with [`absorbing_product`].
    fn recurrence(self, gains: Tensor, terms: Tensor) -> Outcome {
        let totals = self.scan(&[gains, terms], &[1.0, 0.0], |a, b| {
            vec![absorbing_product(a[0], b[0]), absorbing_product(a[1], b[0]) + b[1]]
        })?;
        totals[1].with_rule(&[gains, terms], move |g| {
            let adjoint = attempt("backward", || self.adjoint(gains, g));
            let totals = attempt("backward", || self.recurrence(gains, terms));
            vec![absorbing_product(adjoint, self.previous(totals, 0.0)), adjoint]
        })
    }

    /// The whole gradient of each total of a recurrence, which flows back through the later ones.
    fn adjoint(self, gains: Tensor, gradient: Tensor) -> Outcome {
        self.opposite().recurrence(self.opposite().previous(gains, 0.0), gradient)
    }
}

impl PrefixScan {
    /// Records the scan, and gives its results.
    pub(crate) fn emit(self, first: &[Tensor], sequences: &[Tensor]) -> Outcome<Vec<Tensor>> {
        let (shapes, step) = ([first[0].sizes()?, sequences[0].sizes()?], &self.step.0);
        let layout = |(number, &id): (usize, &usize)| {
            (step.nodes[id].dtype, shapes[usize::from(number >= self.carries)].clone())
        };
        let layouts = Vec::from_iter(step.outputs.iter().enumerate().map(layout));
        Ok(emit_results(Op::PrefixScan(self.into()), &[first, sequences].concat(), &layouts)?.1)
    }
}

/// A product, with all its derivatives, in which zero times infinity is zero.
fn absorbing_product(a: Tensor, b: Tensor) -> Tensor {
    let product = (a * b).masked_fill((a.eq(0) & b.isinf()) | (a.isinf() & b.eq(0)), 0.0);
    let rule = move |g| vec![absorbing_product(g, b), absorbing_product(g, a)];
    product.with_rule(&[a, b], rule).unwrap_or(Tensor::POISON)
}
