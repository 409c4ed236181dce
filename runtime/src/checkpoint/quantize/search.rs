//! Choosing the scales that lose least. Plain rounding lets a group's extremes set its scale; one a
//! little larger or smaller often brings many more of its elements near a code.

use std::array;

use half::f16;
use tensorweld_ir::{Encoding, SUPER_BLOCK, Scales};

use super::Rounded;

/// How many scales are tried for a group. They span from one step fewer than plain rounding does to one more.
const TRIES: usize = 20;

/// Adding this rounds to an integer, and leaves that in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The values `step * scale - minimum`.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    minimum: f32,
}

/// Elements that share a grid. Large ones count for more in its error, since a model depends
/// most on its outliers.
struct Group<const N: usize> {
    values: [f32; N],
    weights: [f32; N],
    steps: [f32; 2],
    /// The weighted sums of one, of the values and of their squares.
    moments: [f32; 3],
}

/// The weighted sums of a group's nearest steps, of their squares and of their products with the values.
#[derive(Clone, Copy)]
struct Sums([f32; 3]);

/// Appends whole blocks, none of whose values is NaN. False if a scale is not finite.
pub fn round(encoding: Encoding, values: &[f32], out: &mut Rounded) -> bool {
    values.chunks(encoding.block()).all(|block| match encoding.scales {
        Scales::Signed => signed_scales(encoding, block, out),
        Scales::WithMinimum => scales_with_minimums(encoding, block, out),
        Scales::Half | Scales::Row => {
            let group = Group::<32>::new(encoding, block);
            // With eight bits there is nothing worth gaining.
            let scale = f16::from_f32(match encoding.bits {
                8 => group.extreme().abs() / group.steps[1],
                _ => group.fit_scale(),
            });
            out.scales.extend(scale.to_le_bytes());
            group.push(Grid { scale: scale.to_f32(), minimum: 0.0 }, encoding, out);
            scale.is_finite()
        }
    })
}

fn signed_scales(encoding: Encoding, block: &[f32], out: &mut Rounded) -> bool {
    let groups: [Group<16>; SUPER_BLOCK / 16] =
        array::from_fn(|at| Group::new(encoding, &block[at * 16..]));
    let wanted = groups.each_ref().map(Group::fit_scale);
    let factor = f16::from_f32(extreme(&wanted) / -128.0);
    out.factors.extend(factor.to_le_bytes());
    for (group, wanted) in groups.iter().zip(wanted) {
        let grid = |scale: f32| Grid { scale: scale * factor.to_f32(), minimum: 0.0 };
        let scale = group.best(around(wanted, factor, [-128.0, 127.0]), grid);
        out.scales.push(scale as i8 as u8);
        group.push(grid(scale), encoding, out);
    }
    factor.is_finite()
}

fn scales_with_minimums(encoding: Encoding, block: &[f32], out: &mut Rounded) -> bool {
    const MOST: f32 = 63.0;
    let groups: [Group<32>; SUPER_BLOCK / 32] =
        array::from_fn(|at| Group::new(encoding, &block[at * 32..]));
    let wanted = groups.each_ref().map(Group::fit_grid);
    let factors = [wanted.map(|own| own.scale), wanted.map(|own| own.minimum)]
        .map(|all| f16::from_f32(extreme(&all) / MOST));
    out.factors.extend(factors.iter().flat_map(|factor| factor.to_le_bytes()));
    let grid = |[scale, minimum]: [f32; 2]| Grid {
        scale: scale * factors[0].to_f32(),
        minimum: minimum * factors[1].to_f32(),
    };
    for (group, wanted) in groups.iter().zip(wanted) {
        let scales = around(wanted.scale, factors[0], [0.0, MOST]);
        let minimums = around(wanted.minimum, factors[1], [0.0, MOST]);
        // Twelve fill whole vectors.
        let pairs: [_; 12] = array::from_fn(|at| [scales[at / 3 % 3], minimums[at % 3]]);
        let pair = group.best(pairs, grid);
        out.scales.extend(pair.map(|own| own as u8));
        group.push(grid(pair), encoding, out);
    }
    factors.iter().all(|factor| factor.is_finite())
}

/// The multiple of `factor` that is nearest to `wanted`, and those beside it.
fn around(wanted: f32, factor: f16, [least, most]: [f32; 2]) -> [f32; 3] {
    let nearest = (wanted * inverse(factor.to_f32())).round();
    [nearest, nearest - 1.0, nearest + 1.0].map(|own| own.clamp(least, most))
}

fn inverse(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// The value of largest magnitude.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most: f32, &own| if own.abs() > most.abs() { own } else { most })
}

impl<const N: usize> Group<N> {
    /// Of the first of `values`.
    fn new(encoding: Encoding, values: &[f32]) -> Self {
        let values: [f32; N] = array::from_fn(|at| values[at]);
        let typical = (values.iter().map(|x| x * x).sum::<f32>() / N as f32).sqrt();
        let weights = values.map(|x| typical + x.abs());
        let mut moments = [0.0; 3];
        for (weight, x) in weights.iter().zip(values) {
            moments = [moments[0] + weight, moments[1] + weight * x, moments[2] + weight * x * x];
        }
        Group { values, weights, steps: encoding.steps().map(|own| own as f32), moments }
    }

    fn extreme(&self) -> f32 {
        extreme(&self.values)
    }

    /// The step that is nearest to `exact`.
    #[inline(always)]
    fn nearest(&self, exact: f32) -> f32 {
        let raised = if exact > self.steps[0] { exact } else { self.steps[0] };
        (if raised < self.steps[1] { raised } else { self.steps[1] }) + ROUNDER - ROUNDER
    }

    /// The inner loop is over the grids, so that it vectorises.
    fn sums<const M: usize>(&self, grids: [Grid; M]) -> [Sums; M] {
        let [mut inverses, mut minimums, mut q, mut qq, mut qx] = [[0.0; M]; 5];
        for (at, grid) in grids.iter().enumerate() {
            (inverses[at], minimums[at]) = (inverse(grid.scale), grid.minimum);
        }
        for (&x, &weight) in self.values.iter().zip(&self.weights) {
            for at in 0..M {
                let step = self.nearest((x + minimums[at]) * inverses[at]);
                q[at] += weight * step;
                qq[at] += weight * step * step;
                qx[at] += weight * step * x;
            }
        }
        array::from_fn(|at| Sums([q[at], qq[at], qx[at]]))
    }

    /// The weighted squared error, with the steps that `sums` are of.
    fn error(&self, &Sums([q, qq, qx]): &Sums, Grid { scale, minimum }: Grid) -> f32 {
        let [one, x, xx] = self.moments;
        xx + scale * (scale * qq - 2.0 * qx) + minimum * (minimum * one + 2.0 * (x - scale * q))
    }

    fn best<T: Copy, const M: usize>(&self, choices: [T; M], grid: impl Fn(T) -> Grid) -> T {
        let grids = choices.map(grid);
        let sums = self.sums(grids);
        let errors: [f32; M] = array::from_fn(|at| self.error(&sums[at], grids[at]));
        choices[(0..M).fold(0, |best, at| if errors[at] < errors[best] { at } else { best })]
    }

    /// The best of the grids that `refit` makes from the steps of each stretched one.
    fn search(&self, stretched: impl Fn(f32) -> Grid, refit: impl Fn(&Sums) -> Grid) -> Grid {
        let grids: [Grid; TRIES] =
            array::from_fn(|at| stretched((2 * at) as f32 / TRIES as f32 - 1.0));
        let (all, mut best) = (self.sums(grids), grids[TRIES / 2]);
        let mut least = self.error(&all[TRIES / 2], best);
        for sums in all {
            let grid = refit(&sums);
            let error = self.error(&sums, grid);
            if error < least {
                (best, least) = (grid, error);
            }
        }
        best
    }

    fn fit_scale(&self) -> f32 {
        let extreme = self.extreme();
        let stretched = |stretch| Grid { scale: extreme / (self.steps[0] - stretch), minimum: 0.0 };
        self.search(stretched, |&Sums([_, qq, qx])| Grid { scale: qx / qq, minimum: 0.0 }).scale
    }

    fn fit_grid(&self) -> Grid {
        let (low, high) =
            self.values.iter().fold((0.0, f32::MIN), |(a, b), &x| (x.min(a), x.max(b)));
        let stretched = |stretch: f32| {
            let scale = (high - low) / (self.steps[1] + stretch);
            Grid { scale, minimum: scale * stretch / 2.0 - low }
        };
        let [one, x, _] = self.moments;
        self.search(stretched, |&Sums([q, qq, qx])| {
            let scale = (one * qx - q * x) / (one * qq - q * q);
            let minimum = (scale * q - x) / one;
            // Neither can be stored if it is negative.
            match scale >= 0.0 && minimum >= 0.0 {
                true => Grid { scale, minimum },
                false => Grid { scale: (qx / qq).max(0.0), minimum: 0.0 },
            }
        })
    }

    fn push(&self, grid: Grid, encoding: Encoding, out: &mut Rounded) {
        let (inverse, mut codes) = (inverse(grid.scale), [0; N]);
        for (code, x) in codes.iter_mut().zip(&self.values) {
            let step = (self.nearest((x + grid.minimum) * inverse) + ROUNDER).to_bits() as u8;
            *code = step.wrapping_add(encoding.offset);
        }
        out.codes.extend_from_slice(&codes);
    }
}
