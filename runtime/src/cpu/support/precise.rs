//! Functions that need f64 on the way to an accurate f32. Like those of [`math`](super::math) they
//! have no branches or calls.

use std::f64::consts::{LN_2, LOG2_E, PI};

use super::math::{in_octaves, in_pairs};

/// Adding this rounds to an integer, and leaves that integer in the low bits.
const ROUNDER: f64 = (3_u64 << 51) as f64;

/// The first 256 bits after the point of 1 / π.
const INVERSE_PI: [u128; 2] =
    [0x517C_C1B7_2722_0A94_FE13_ABE8_FA9A_6EE0, 0x6DB1_4ACC_9E21_C820_FF28_B1D5_EF5D_E2B0];

/// From this biased exponent on, every f32 is an integer.
const WHOLE: u32 = 150;

/// For an angle that is a multiple of `2^i`, 1 / π without the bits that only add whole turns: the
/// next 29, whose product with the angle is exact, and the rest.
static HALF_TURNS: [[f64; 2]; 256 - WHOLE as usize] = {
    let (mut table, mut i) = ([[0.0; 2]; _], 0);
    while i < table.len() {
        let bits = match i {
            0 => INVERSE_PI[0] >> 1,
            _ => INVERSE_PI[0] << (i - 1) | INVERSE_PI[1] >> 1 >> (128 - i),
        };
        let (high, unit) = (bits >> 99 << 99, f64::from_bits((1023 - 127 - i as u64) << 52));
        table[i] = [high as f64 * unit, (bits - high) as f64 * unit];
        i += 1;
    }
    table
};

#[inline(always)]
fn mul_add<const FMA: bool>(a: f64, b: f64, c: f64) -> f64 {
    if FMA { a.mul_add(b, c) } else { a * b + c }
}

#[inline(always)]
pub fn sin<const FMA: bool>(x: f32) -> f32 {
    f32::from_bits(shifted_sine::<FMA>(x.abs(), 0.0).to_bits() ^ (x.to_bits() & 1 << 31))
}

#[inline(always)]
pub fn cos<const FMA: bool>(x: f32) -> f32 {
    shifted_sine::<FMA>(x.abs(), 0.5)
}

/// The sine of `x + π * shift`, where `x` is not negative.
#[inline(always)]
fn shifted_sine<const FMA: bool>(x: f32, shift: f64) -> f32 {
    let [high, low] = HALF_TURNS[((x.to_bits() >> 23 & 255).max(WHOLE) - WHOLE) as usize];
    let (high, low) = (f64::from(x) * high, f64::from(x) * low);
    let rounded = (high + (low + shift)) + ROUNDER;
    let angle = ((high - (rounded - ROUNDER - shift)) + low) * PI;
    let square = angle * angle;
    let series = in_pairs!(square; 1.0 / 6_227_020_800.0, [-1.0 / 39_916_800.0, 1.0 / 362_880.0],
        [-1.0 / 5040.0, 1.0 / 120.0], [-1.0 / 6.0, 1.0]);
    f64::from_bits((angle * series).to_bits() ^ rounded.to_bits() << 63) as f32
}

/// With the special cases of C's `powf`.
#[inline(always)]
pub fn pow<const FMA: bool>(x: f32, y: f32) -> f32 {
    let (size, wide) = (x.abs(), f64::from(y));
    let power = exp2::<FMA>(wide * log2::<FMA>(size)) as f32;
    let (rounded, is_large) = (wide + ROUNDER, y.abs() >= (1 << 24) as f32);
    let is_whole = is_large | (rounded - ROUNDER == wide);
    let sign = if is_whole & !is_large { (rounded.to_bits() as u32) << 31 } else { 0 };
    if (y == 0.0) | (x == 1.0) | (size == 1.0) & is_large {
        1.0
    } else if (x < 0.0) & (size < f32::INFINITY) & !is_whole {
        f32::NAN
    } else {
        f32::from_bits(power.to_bits() | (x.to_bits() & sign))
    }
}

/// Of a number that is not negative.
#[inline(always)]
fn log2<const FMA: bool>(x: f32) -> f64 {
    let (m, n) = in_octaves(x);
    let s = (f64::from(m) - 1.0) / (f64::from(m) + 1.0);
    let square = s * s;
    let series = in_pairs!(square; 2.0 / 13.0, [2.0 / 11.0, 2.0 / 9.0], [2.0 / 7.0, 2.0 / 5.0],
        [2.0 / 3.0, 2.0]);
    let finite = if x == 0.0 { f32::NEG_INFINITY } else { n };
    f64::from(if x < f32::INFINITY { finite } else { x }) + s * LOG2_E * series
}

/// Accurate as far as an f32 reaches.
#[inline(always)]
fn exp2<const FMA: bool>(x: f64) -> f64 {
    let x = x.clamp(-200.0, 200.0);
    let rounded = x + ROUNDER;
    let r = (x - (rounded - ROUNDER)) * LN_2;
    let series = in_pairs!(r; 1.0 / 40_320.0, [1.0 / 5040.0, 1.0 / 720.0],
        [1.0 / 120.0, 1.0 / 24.0], [1.0 / 6.0, 0.5], [1.0, 1.0]);
    series * f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52)
}
