//! Scalar functions without branches or calls, so that loops over them vectorise.
//!
//! `FMA` says whether the processor has a fused multiply-add. The transcendental functions have a
//! relative error below 1e-6.

use half::f16;

#[inline(always)]
pub fn mul_add<const FMA: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FMA { a.mul_add(b, c) } else { a * b + c }
}

/// The polynomial with these coefficients, highest degree first.
macro_rules! horner {
    ($x:ident; $first:expr $(, $rest:expr)*) => {{
        let sum = $first;
        $(let sum = mul_add::<FMA>(sum, $x, $rest);)*
        sum
    }};
}

/// The same, with the coefficients after the first in pairs. That halves the chain of operations
/// that each wait for the last, which is what holds up a loop over a long function.
macro_rules! in_pairs {
    ($x:ident; $first:expr $(, [$odd:expr, $even:expr])*) => {{
        let (sum, square) = ($first, $x * $x);
        $(let sum = mul_add::<FMA>(sum, square, mul_add::<FMA>($odd, $x, $even));)*
        sum
    }};
}

pub(super) use in_pairs;

#[inline(always)]
pub fn exp<const FMA: bool>(x: f32) -> f32 {
    // Below this the result is zero. Reaching it by underflow would be many times slower.
    let vanishes = x < -104.0;
    let x = if vanishes {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    };
    let (power, n) = exp_in_parts::<FMA>(x);
    // Two factors reach the subnormal numbers and infinity, which one cannot.
    let result = power * two_to_the(n >> 1) * two_to_the(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { result }
}

/// [`exp`] of a number that is below 88, with zero in place of a result that is nearly subnormal.
#[inline(always)]
pub(super) fn softmax_exp<const FMA: bool>(x: f32) -> f32 {
    let (power, n) = exp_in_parts::<FMA>(x);
    if x < -86.0 { 0.0 } else { power * two_to_the(n) }
}

/// A number near one, and the power of two that it is to be multiplied by.
#[inline(always)]
fn exp_in_parts<const FMA: bool>(x: f32) -> (f32, i32) {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let rounded = mul_add::<FMA>(x, std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<FMA>(n, -LN_2_LOW, mul_add::<FMA>(n, -LN_2_HIGH, x));
    let highest = horner!(r; 1.0 / 5040.0, 1.0 / 720.0);
    let rest = in_pairs!(r; highest, [1.0 / 120.0, 1.0 / 24.0], [1.0 / 6.0, 0.5]);
    let power = 1.0 + mul_add::<FMA>(rest, r * r, r);
    (power, (rounded.to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32))
}

#[inline(always)]
fn two_to_the(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// A positive `x` as `m` and `n`: it is `m * 2^n`, and `m` is within a factor of √2 of one.
#[inline(always)]
pub(super) fn in_octaves(x: f32) -> (f32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = (if subnormal { x * two_to_the(24) } else { x }).to_bits() as i32;
    let n = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(bits.wrapping_sub(n << 23) as u32);
    (m, (if subnormal { n - 24 } else { n }) as f32)
}

#[inline(always)]
pub fn log<const FMA: bool>(x: f32) -> f32 {
    let (m, n) = in_octaves(x);
    let s = (m - 1.0) / (m + 1.0);
    let square = s * s;
    let series = s * horner!(square; 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0);
    let usual = mul_add::<FMA>(n, std::f32::consts::LN_2, series);
    let unusual = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) { usual } else { unusual }
}

#[inline(always)]
pub fn log1p<const FMA: bool>(x: f32) -> f32 {
    // The quotient undoes the rounding of the sum.
    let sum = 1.0 + x;
    let corrected = log::<FMA>(sum) * (x / (sum - 1.0));
    if (sum == 1.0) | (sum == f32::INFINITY) { x } else { corrected }
}

#[inline(always)]
pub fn sigmoid<const FMA: bool>(x: f32) -> f32 {
    let small = exp::<FMA>(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub fn tanh<const FMA: bool>(x: f32) -> f32 {
    let (size, square) = (x.abs(), x * x);
    let series = horner!(square; -1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0);
    let decay = exp::<FMA>(-2.0 * if size > 10.0 { 10.0 } else { size });
    (if size < 0.35 { size * series } else { (1.0 - decay) / (1.0 + decay) }).copysign(x)
}

#[inline(always)]
pub fn erf<const FMA: bool>(x: f32) -> f32 {
    // A minimax fit up to 3.92, beyond which the result rounds to one.
    let square = x * x;
    let highest = horner!(square; 2.050_085_9e-6, 2.848_834_8e-4);
    let above = in_pairs!(square; highest, [3.765_641_7e-3, 0.052_748_8],
        [0.190_407_02, std::f32::consts::FRAC_2_SQRT_PI]);
    let highest = horner!(square; 3.809_174e-5, 1.162_541_9e-3);
    let below = in_pairs!(square; highest, [0.014_969_266, 0.114_109_345], [0.502_076_57, 1.0]);
    let size = x.abs() * (above / below);
    (if (square > 3.92 * 3.92) | (size > 1.0) { 1.0 } else { size }).copysign(x)
}

/// NaN if either is.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    if (a > b) | a.is_nan() { a } else { b }
}

/// NaN if either is.
#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    if (a < b) | a.is_nan() { a } else { b }
}

/// Rounds towards negative infinity, and gives zero when dividing by zero.
#[inline(always)]
pub fn floor_div(a: i64, b: i64) -> i64 {
    if b == 0 { 0 } else { a.wrapping_div_euclid(b) }
}

/// What [`floor_div`] leaves over.
#[inline(always)]
pub fn floor_mod(a: i64, b: i64) -> i64 {
    if b == 0 { 0 } else { a.wrapping_rem_euclid(b) }
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let nearest_even = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    ((if x.is_nan() { bits | 0x40_0000 } else { nearest_even }) >> 16) as u16
}

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let size = u32::from(bits & 0x7FFF);
    let wide = if size < 0x400 {
        (size as i32 as f32 * two_to_the(-24)).to_bits()
    } else {
        (size << 13) + (if size < 0x7C00 { 127 - 15 } else { 255 - 31 } << 23)
    };
    f32::from_bits(wide | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
pub fn to_f16(x: f32) -> u16 {
    f16::from_f32_const(x).to_bits()
}

#[cfg(test)]
mod tests {
    use super::super::{cos, pow, sin};
    use super::*;

    /// Floats of every size and both signs, with the values that are easiest to get wrong.
    fn samples() -> impl Iterator<Item = f32> {
        let edges = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, 88.8, -103.9];
        (0..=u32::MAX).step_by(8191).map(f32::from_bits).chain(edges)
    }

    fn assert_close(name: &str, versions: [fn(f32) -> f32; 2], exact: fn(f64) -> f64) {
        for (x, version) in samples().flat_map(|x| versions.map(|version| (x, version))) {
            let (got, wanted) = (version(x), exact(x.into()) as f32);
            let close = (got - wanted).abs() <= 1e-6 * wanted.abs() + f32::from_bits(1);
            let same = got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan();
            let same_sign = got.is_sign_negative() == wanted.is_sign_negative();
            assert!(
                same || close && same_sign && wanted.is_finite(),
                "{name}({x:e}) is {got:e}, not {wanted:e}"
            );
        }
    }

    #[test]
    fn transcendental_functions_are_accurate_everywhere() {
        assert_close("exp", [exp::<false>, exp::<true>], libm::exp);
        assert_close("log", [log::<false>, log::<true>], libm::log);
        assert_close("log1p", [log1p::<false>, log1p::<true>], libm::log1p);
        assert_close("tanh", [tanh::<false>, tanh::<true>], libm::tanh);
        assert_close("erf", [erf::<false>, erf::<true>], libm::erf);
        assert_close("sigmoid", [sigmoid::<false>, sigmoid::<true>], |x| {
            1.0 / (1.0 + libm::exp(-x))
        });
    }

    /// Whether it is what the exact value rounds to, or would be if that were very slightly off.
    fn is_rounded(got: f32, exact: f64) -> bool {
        let near = [1.0 - 1e-8, 1.0, 1.0 + 1e-8].map(|factor| ((exact * factor) as f32).to_bits());
        near.contains(&got.to_bits()) || got.is_nan() && exact.is_nan()
    }

    #[test]
    fn sines_and_cosines_are_accurate_at_any_angle() {
        let near_zeros =
            (0..50_000).map(|turn| (f64::from(turn) * std::f64::consts::FRAC_PI_2) as f32);
        // Of all f32s, this one is nearest to a multiple of a quarter turn.
        let hardest = 16_367_173.0 * 2_f32.powi(72);
        for x in samples().chain(near_zeros).chain([hardest, 2.0 * hardest, f32::MAX]) {
            for got in [sin::<false>(x), sin::<true>(x)] {
                assert!(is_rounded(got, libm::sin(x.into())), "sin({x:e}) is {got:e}");
            }
            for got in [cos::<false>(x), cos::<true>(x)] {
                assert!(is_rounded(got, libm::cos(x.into())), "cos({x:e}) is {got:e}");
            }
        }
    }

    #[test]
    fn powers_are_accurate_and_have_the_usual_special_cases() {
        let sizes = [0.0, 1e-40, 1e-3, 0.5, 0.999_999_9, 1.0, 1.000_001, 1.4, 2.0, 2.5, 3.0, 10.0];
        let large = [38.0, 251.0, 16_777_215.0, 7e7, 3e30, f32::INFINITY, f32::NAN];
        let edges: Vec<f32> = sizes.into_iter().chain(large).flat_map(|x| [x, -x]).collect();
        for a in samples().step_by(17).chain(edges.clone()) {
            for (x, y) in edges.iter().flat_map(|&b| [(a, b), (b, a)]) {
                let exact = libm::pow(x.into(), y.into());
                for got in [pow::<false>(x, y), pow::<true>(x, y)] {
                    assert!(is_rounded(got, exact), "{x:e}^{y:e} is {got:e}");
                }
            }
        }
    }

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (got, wanted) = (from_f16(bits), f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan(), "{bits}");
        }
    }

    #[test]
    fn bf16_rounds_to_nearest_even() {
        for x in samples().chain([0x3F80_8000, 0x3F81_8000].map(f32::from_bits)) {
            assert_eq!(to_bf16(x), half::bf16::from_f32(x).to_bits(), "{x:e}");
        }
    }
}
