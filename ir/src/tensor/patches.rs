//! A convolution and both its gradients as products with a view of patches, which a target can
//! read in place.

use super::matmul::allows_tf32;
use super::window::Window;
use crate::graph::Op;
use crate::record::{Outcome, emit, try_attempt};
use crate::{Dim, Expr, Tensor};

/// Tensor cores are fed runs of this many bytes.
const RUN_BYTES: i64 = 16;
/// Runs of 16-bit elements that straddle the cache's sectors take twice as long to gather.
const SECTOR_BYTES: i64 = 32;
/// A product with fewer columns than this takes no less time.
const FEW_COLUMNS: i64 = 32;

/// Takes `[batch, inputs, ..]` through a weight `[outputs, inputs / groups, ..]` of the same type.
#[derive(Clone, Copy)]
pub(super) struct Convolution<const N: usize> {
    pub windows: [Window; N],
    pub groups: Expr,
}

impl Tensor {
    /// With each window's zeros around its axis, from the third on.
    pub(super) fn padded_for(self, windows: &[Window]) -> Tensor {
        let pad =
            |x: Tensor, (axis, own): (i64, &Window)| x.pad(axis, own.padding, own.padding, 0.0);
        (2..).zip(windows).fold(self, pad)
    }
}

/// How many of its elements make a run.
fn run_of(x: Tensor) -> i64 {
    RUN_BYTES / x.dtype().size() as i64
}

impl<const N: usize> Convolution<N> {
    /// The f32 result.
    pub fn apply(self, x: Tensor, weight: Tensor) -> Outcome {
        if self.has_few_outputs(&weight.sizes()?) {
            return self.by_taps(x, weight);
        }
        let ((patches, places), filter) = (self.patches(x)?, weight.sizes()?);
        let mut filters = weight.movedim(1, -1);
        if let Some(spare) = self.spare_channels(x)? {
            filters = filters.flatten(-2, -1).pad(-1, 0, spare, 0.0);
        }
        let filters =
            filters.reshaped(&[self.groups, filter[0] / self.groups, patches.sizes()?[2]]);
        let product = patches.product_with(filters.t())?.transpose(0, 1);
        let y = product.reshaped(&[&places[..], &filter[..1]].concat()).movedim(-1, 1);
        y.with_rule(&[x, weight], move |g| {
            let gradients = try_attempt("backward", || self.gradients(x, weight, g));
            gradients.unwrap_or_else(|| vec![Tensor::POISON; 2])
        })
    }

    fn has_few_outputs(self, filter: &[Expr]) -> bool {
        let Window { size, stride, .. } = self.windows[N - 1];
        let is_plain = self.groups == Expr::ONE && size > 1 && stride == 1;
        let fits = |outputs: i64| outputs > 0 && outputs <= FEW_COLUMNS / size;
        is_plain && filter[0].as_const().is_some_and(fits) && filter[1].at_bounds() >= FEW_COLUMNS
    }

    /// Gives each tap of the last axis outputs of its own, and adds those up, shifted. That spares
    /// gathering each input once for every such tap.
    fn by_taps(mut self, x: Tensor, weight: Tensor) -> Outcome {
        let (axis, last, outputs) = (N + 1, self.windows[N - 1], weight.sizes()?[0]);
        let count = last.count(x.sizes()?[axis] + 2 * last.padding)?;
        self.windows[N - 1] = Window { size: 1, stride: 1, padding: 0, dilation: 1 };
        let spare = (-outputs.at_bounds() * last.size).rem_euclid(run_of(x));
        let filters = weight.movedim(-1, 0).flatten(0, 1).unsqueeze(-1).pad(0, 0, spare, 0.0);
        let all = self.apply(x, filters)?;
        let tap = |tap: i64| {
            let own = all.sliced(1, outputs * tap, outputs);
            let padded = own.pad(-1, last.padding, last.padding, 0.0);
            padded.sliced(axis, (tap * last.dilation).into(), count)
        };
        Ok((1..last.size).fold(tap(0), |sum, own| sum + tap(own)))
    }

    /// Channels that are no whole runs, such as an image's three, cannot be read in place. The last
    /// axis's taps then join them in a copy, if windows overlap and that is not much larger than the
    /// patches. Exact f32 is bound by its arithmetic, so its elements are gathered one by one. This gives the zeros that
    /// fill up its last run.
    fn spare_channels(self, x: Tensor) -> Outcome<Option<Dim>> {
        let (dtype, shape) = x.layout()?;
        let (Some(channels), [others @ .., last]) = (shape[1].as_const(), &self.windows[..]) else {
            return Ok(None);
        };
        let used = channels.saturating_mul(last.size);
        let unit = if dtype.size() == 2 { SECTOR_BYTES / 2 } else { run_of(x) };
        let spare = (-used).rem_euclid(unit);
        let copied =
            others.iter().fold(used.saturating_add(spare), |n, own| n.saturating_mul(own.stride));
        let patch = others.iter().fold(used, |n, own| n.saturating_mul(own.size));
        let is_rounded = dtype.size() == 2 || allows_tf32(dtype);
        let is_odd = is_rounded && self.groups == Expr::ONE && channels % run_of(x) != 0;
        let overlaps = others.iter().any(|own| own.stride < own.size);
        Ok((is_odd && overlaps && copied / 2 < patch).then(|| Expr::from(spare).into()))
    }

    /// `[groups, places, taps × inputs / groups]`, and the sizes that make up the places.
    fn patches(mut self, mut x: Tensor) -> Outcome<(Tensor, Vec<Expr>)> {
        if let Some(spare) = self.spare_channels(x)? {
            let (axis, last) = (N + 1, self.windows[N - 1]);
            let taps = x.pad(axis as i64, last.padding, last.padding, 0.0).windows(axis, last)?;
            let runs = taps.movedim(1, -1).flatten(-2, -1).pad(-1, 0, spare, 0.0);
            x = emit(Op::Copy, &[runs], x.dtype(), &runs.sizes()?).movedim(-1, 1);
            self.windows[N - 1] = Window { size: 1, stride: 1, padding: 0, dilation: 1 };
        }
        let mut x = x.padded_for(&self.windows);
        for (axis, window) in (2..).zip(self.windows) {
            x = x.windows(axis, window)?;
        }
        let shape = x.sizes()?;
        let (places, inputs) = ([&shape[..1], &shape[2..2 + N]].concat(), shape[1] / self.groups);
        // Channels go last, which is the order in which a product leaves them.
        let patches = x.unflatten(1, (self.groups, inputs)).movedim(2, -1).movedim(1, 0);
        let depth = Expr::product(&shape[2 + N..]) * inputs;
        Ok((patches.reshaped(&[self.groups, Expr::product(&places), depth]), places))
    }

    fn gradients(self, x: Tensor, weight: Tensor, g: Tensor) -> Outcome<Vec<Tensor>> {
        let ((dtype, shape), filter) = (x.layout()?, weight.sizes()?);
        let (g, (patches, places)) = (g.to_dtype(dtype), self.patches(x)?);
        let rows = [Expr::product(&places), self.groups, filter[0] / self.groups];
        let g_rows = g.movedim(1, -1).reshaped(&rows).transpose(0, 1);
        // Only a left operand can be gathered. Without that, the gradient can lie as the weight does.
        let is_pointwise = self.groups == Expr::ONE
            && self.windows.iter().all(|own| (own.size, own.stride, own.padding) == (1, 1, 0));
        let mut d_filters = match is_pointwise {
            true => g_rows.t().product_with(patches)?.to_dtype(dtype),
            false => patches.t().product_with(g_rows)?.to_dtype(dtype).t(),
        };
        let channels_last = [&filter[..1], &filter[2..], &filter[1..2]].concat();
        if let Some(spare) = self.spare_channels(x)? {
            let used = filter[N + 1] * filter[1];
            let runs = [filter[0], Expr::product(&filter[2..=N]), used + spare.expr()];
            d_filters = d_filters.reshaped(&runs).sliced(2, Expr::ZERO, used);
        }
        let d_weight = d_filters.reshaped(&channels_last).movedim(-1, 1);
        let dx = self.transposed(g, weight, std::array::from_fn(|axis| shape[2 + axis]))?;
        Ok(vec![dx.to_dtype(dtype), d_weight])
    }

    /// The f32 gradient of an input of these lengths, from the result's `g`.
    ///
    /// The positions that are alike modulo the stride are reached by the same taps. So it is a
    /// convolution of stride one, with a set of flipped taps and of outputs for each such phase.
    pub fn transposed(self, mut g: Tensor, weight: Tensor, lengths: [Expr; N]) -> Outcome {
        let filter = weight.sizes()?;
        let mut weight = weight.unflatten(0, (self.groups, filter[0] / self.groups));
        let (mut inner, mut reached) = (self, [Expr::ONE; N]);
        for (number, Window { size, stride, padding, dilation }) in
            self.windows.into_iter().enumerate()
        {
            let (axis, tap_axis) = (2 + number as i64, 3 + 2 * number as i64);
            // Only with a stride must a dilation's gaps be filled in.
            let (gap, dilation) = if stride == 1 { (0, dilation) } else { (dilation - 1, 1) };
            let taps = ((size - 1) * (gap + 1) + stride) / stride;
            let spaced = weight.unsqueeze(tap_axis + 1).pad(tap_axis + 1, 0, gap, 0.0);
            // A filter that is shorter than its stride leaves the other phases zero.
            let phases = stride.min((size - 1) * (gap + 1) + 1);
            reached[number] = phases.into();
            let spare = taps * phases - size * (gap + 1);
            let spaced = spaced.flatten(tap_axis, tap_axis + 1).pad(tap_axis, 0, spare, 0.0);
            weight = spaced.unflatten(tap_axis, (taps, phases)).flip(tap_axis);

            inner.windows[number] = Window { size: taps, stride: 1, padding: 0, dilation };
            let reach = inner.windows[number].span() - 1;
            let count = (lengths[number] + padding % stride).div_ceil(stride);
            let padded = g.pad(axis, reach, reach + 1, 0.0);
            g = padded.sliced(axis as usize, (padding / stride).into(), count + reach);
        }
        // From [group, output, input, (tap, phase)..] to [group, phase.., input, output, tap..].
        let [taps, phases] = [3, 4].map(|first| (0..N).map(move |number| first + 2 * number));
        let order: Vec<usize> = [0].into_iter().chain(phases).chain([2, 1]).chain(taps).collect();
        let weight = weight.permuted(&order).flatten(0, N as i64 + 1);

        let spread = inner.apply(g, weight)?;
        let (shape, strides) = (spread.sizes()?, self.windows.map(|own| Expr::from(own.stride)));
        let parts = [&[shape[0], self.groups], &reached[..], &filter[1..2], &shape[2..]].concat();
        let spread = (0..N).fold(spread.reshaped(&parts), |x, number| {
            x.pad(2 + number as i64, 0, strides[number] - reached[number], 0.0)
        });
        let pairs = (0..N).flat_map(|number| [3 + N + number, 2 + number]);
        let order: Vec<usize> = [0, 1, 2 + N].into_iter().chain(pairs).collect();
        let mut whole = vec![shape[0], self.groups * filter[1]];
        whole.extend((0..N).map(|number| shape[2 + number] * strides[number]));
        let mut x = spread.permuted(&order).reshaped(&whole);
        for (number, window) in self.windows.into_iter().enumerate() {
            x = x.sliced(2 + number, (window.padding % window.stride).into(), lengths[number]);
        }
        Ok(x)
    }
}
