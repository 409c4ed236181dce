// f32 arithmetic as the interpreter has it.
//
// WGSL lets a compiler assume that floats are finite, and its own functions are accurate only to a few
// digits, or over a short range. So special values are told by their bits, and the functions are built here.

// A constant that the compiler cannot see, and so can neither refuse nor fold away.
fn special(bits: u32) -> f32 { return bitcast<f32>(bits + u32(arguments.zero)); }

// Keeps the compiler from reordering sums, or from taking `x - x` for zero.
fn opaque(x: f32) -> f32 { return special(bitcast<u32>(x)); }

fn add_f32(a: f32, b: f32) -> f32 { return opaque(a + b); }

fn sub_f32(a: f32, b: f32) -> f32 { return opaque(a - opaque(b)); }

fn mul_f32(a: f32, b: f32) -> f32 { return opaque(a * b); }

fn infinity() -> f32 { return special(0x7F800000u); }

fn not_a_number() -> f32 { return special(0x7FC00000u); }

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }

fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }

fn with_sign(size: f32, bit: u32) -> f32 { return bitcast<f32>(magnitude_bits(size) | bit); }

fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7F800000u; }

fn is_infinite(x: f32) -> bool { return magnitude_bits(x) == 0x7F800000u; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7F800000u; }

// A subnormal number counts as zero.
fn is_zero(x: f32) -> bool { return magnitude_bits(x) < 0x800000u; }

fn is_normal(x: f32) -> bool { return is_finite(x) & !is_zero(x); }

fn exponent_of(x: f32) -> i32 { return i32(magnitude_bits(x) >> 23u) - 127; }

fn mantissa_of(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7FFFFFu) | 0x800000u; }

fn two_to_the(n: i32) -> f32 { return bitcast<f32>(u32(n + 127) << 23u); }

// A positive normal `x` times 2^n, which may overflow or vanish.
fn scaled(x: f32, n: i32) -> f32 {
  let exponent = exponent_of(x) + n;
  let bits = bitcast<u32>(x) + (u32(n) << 23u);
  return bitcast<f32>(select(select(bits, 0x7F800000u, exponent > 127), 0u, exponent < -126));
}

fn are_ordered(a: f32, b: f32) -> bool { return !is_nan(a) & !is_nan(b); }

fn eq_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a == b); }

fn ne_f32(a: f32, b: f32) -> bool { return !eq_f32(a, b); }

fn lt_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a < b); }

fn le_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a <= b); }

fn max_f32(a: f32, b: f32) -> f32 { return select(not_a_number(), max(a, b), are_ordered(a, b)); }

fn min_f32(a: f32, b: f32) -> f32 { return select(not_a_number(), min(a, b), are_ordered(a, b)); }

fn neg_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u); }

// Rounded correctly, so that an exact quotient is exact. An estimate's remainder is small, so it can be
// found modulo 2^32.
fn div_f32(a: f32, b: f32) -> f32 {
  let divisor = mantissa_of(b);
  let is_less = mantissa_of(a) < divisor;
  let dividend = mantissa_of(a) << u32(is_less);
  let inverse = 1.0 / f32(divisor);
  var digits = u32(f32(dividend) * inverse * 0x1p23f);
  digits += u32(i32(round(f32(i32((dividend << 23u) - digits * divisor)) * inverse)));
  let twice_rest = 2 * i32((dividend << 23u) - digits * divisor);
  digits = digits + u32(twice_rest > i32(divisor)) - u32(twice_rest < -i32(divisor));
  var size = scaled(f32(digits), exponent_of(a) - exponent_of(b) - 23 - i32(is_less));
  if !is_normal(a) | !is_normal(b) {
    let is_undefined = !are_ordered(a, b) | (is_zero(a) & is_zero(b)) | (is_infinite(a) & is_infinite(b));
    size = select(select(0.0, infinity(), is_infinite(a) | is_zero(b)), not_a_number(), is_undefined);
  }
  return with_sign(size, sign_bit(a) ^ sign_bit(b));
}

// Exact: long division, eight bits at a time.
fn rem_f32(a: f32, b: f32) -> f32 {
  if !is_finite(a) | is_nan(b) | is_zero(b) { return not_a_number(); }
  if magnitude_bits(a) < magnitude_bits(b) { return a; }
  var rest = mantissa_of(a) % mantissa_of(b);
  for (var bits = exponent_of(a) - exponent_of(b); bits > 0; bits -= 8) { rest = (rest << u32(min(bits, 8))) % mantissa_of(b); }
  return with_sign(select(scaled(f32(rest), exponent_of(b) - 23), 0.0, rest == 0u), sign_bit(a));
}

// Rounded correctly, as a quotient is.
fn sqrt_f32(x: f32) -> f32 {
  if is_zero(x) { return with_sign(0.0, sign_bit(x)); }
  if sign_bit(x) != 0u { return not_a_number(); }
  if !is_finite(x) { return x; }
  let square = mantissa_of(x) << u32(exponent_of(x) & 1);
  var root = u32(sqrt(f32(square) * 0x1p23f));
  root += u32(i32(round(f32(i32((square << 23u) - root * root)) / f32(2u * root))));
  let rest = i32((square << 23u) - root * root);
  root = root + u32(rest > i32(root)) - u32(rest <= -i32(root));
  return scaled(f32(root), (exponent_of(x) >> 1u) - 23);
}

fn rsqrt_f32(x: f32) -> f32 {
  if is_zero(x) { return with_sign(infinity(), sign_bit(x)); }
  return select(select(inverseSqrt(x), 0.0, is_infinite(x)), not_a_number(), is_nan(x) | (sign_bit(x) != 0u));
}

fn exp_f32(x: f32) -> f32 {
  let usual = exp2(clamp(x * 1.442695, -127.0, 127.99999));
  let extreme = select(infinity(), 0.0, sign_bit(x) != 0u);
  let limit = select(0x42B17217u, 0x42AEAC4Fu, sign_bit(x) != 0u);
  return select(select(usual, extreme, magnitude_bits(x) > limit), x, is_nan(x));
}

// `log((1 + s) / (1 - s))`, for `|s|` up to 0.172.
fn log_of_ratio(s: f32) -> f32 {
  let square = s * s;
  return s * fma(fma(fma(fma(2.0 / 9.0, square, 2.0 / 7.0), square, 2.0 / 5.0), square, 2.0 / 3.0), square, 2.0);
}

// A positive normal `x` is `m * 2^n`, with `m` within a factor of √2 of one. This is `log(m)` and `n`.
fn in_octaves(x: f32) -> vec2f {
  let n = (bitcast<i32>(x) - 0x3F3504F3) >> 23u;
  let m = bitcast<f32>(bitcast<i32>(x) - (n << 23u));
  return vec2f(log_of_ratio((m - 1.0) / (m + 1.0)), f32(n));
}

fn log_f32(x: f32) -> f32 {
  if is_zero(x) { return special(0xFF800000u); }
  if sign_bit(x) != 0u { return not_a_number(); }
  let parts = in_octaves(x);
  return select(x, fma(parts.y, 0.6931472, parts.x), is_finite(x));
}

fn log1p_f32(x: f32) -> f32 {
  if magnitude_bits(x) < 0x33800000u { return x; }
  if is_finite(x) & (x > -0.29) & (x < 0.41) { return log_of_ratio(x / (2.0 + x)); }
  return log_f32(1.0 + x);
}

fn pow_f32(x: f32, y: f32) -> f32 {
  if is_zero(y) | (bitcast<u32>(x) == 0x3F800000u) { return 1.0; }
  if !are_ordered(x, y) { return not_a_number(); }
  let is_whole = is_infinite(y) | (trunc(y) == y);
  let is_odd = is_whole & (exponent_of(y) < 24) & (trunc(y * 0.5) != y * 0.5);
  let bit = select(0u, sign_bit(x), is_odd);
  if !is_normal(x) | is_infinite(y) {
    let grows = (magnitude_bits(x) > 0x3F800000u) == (sign_bit(y) == 0u);
    return with_sign(select(select(0.0, infinity(), grows), 1.0, magnitude_bits(x) == 0x3F800000u), bit);
  }
  if !is_whole & (x < 0.0) { return not_a_number(); }
  if is_whole & (y > 0.0) & (y <= 16.0) {
    var power = x;
    for (var factors = 1; factors < i32(y); factors++) { power *= x; }
    return power;
  }
  // Each half of the exponent times `n` is exact, and so is taking the whole part from that.
  let parts = in_octaves(abs(x));
  let bounded = clamp(y, -0x1p40f, 0x1p40f);
  let high = bitcast<f32>(bitcast<u32>(bounded) & 0xFFFFF000u);
  let terms = vec3f(high * parts.y, opaque(bounded - high) * parts.y, bounded * parts.x * 1.442695);
  let whole = round(terms);
  let rest = terms - whole;
  return with_sign(scaled(exp2(rest.x + rest.y + rest.z), i32(clamp(whole.x + whole.y + whole.z, -300.0, 300.0))), bit);
}

// The sine of `|x|` and as many quarter turns more. The angle is reduced with integers, by as many bits of
// 2/π as it needs.
fn sine(x: f32, quarters: u32) -> f32 {
  if !is_finite(x) { return not_a_number(); }
  var angle = abs(x);
  var quadrant = quarters;
  if angle > 0.785 {
    var digits = array(0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu);
    let at = u32(exponent_of(x) + 7);
    let upper = vec3u(digits[at >> 5u], digits[(at >> 5u) + 1u], digits[(at >> 5u) + 2u]);
    let lower = vec3u(upper.y, upper.z, digits[(at >> 5u) + 3u]);
    let bits = (upper << vec3u(at & 31u)) | ((lower >> vec3u(1u)) >> vec3u(~at & 31u));
    let m = mantissa_of(x);
    let turns = add_i64(full_product(m, bits.y), vec2u(full_product(m, bits.z).y, m * bits.x));
    quadrant += (turns.y + 0x20000000u) >> 30u;
    angle = nearest_f32(shifted_up(turns, 2u)) * (1.5707963267948966 * 0x1p-64);
  }
  let square = angle * angle;
  let odd = fma(fma(fma(1.0 / 362880.0, square, -1.0 / 5040.0), square, 1.0 / 120.0), square, -1.0 / 6.0);
  let even = fma(fma(fma(fma(-1.0 / 3628800.0, square, 1.0 / 40320.0), square, -1.0 / 720.0), square, 1.0 / 24.0), square, -0.5);
  let value = select(fma(odd * square, angle, angle), fma(even, square, 1.0), (quadrant & 1u) == 1u);
  return select(value, -value, (quadrant & 2u) == 2u);
}

fn sin_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(sine(x, 0u)) ^ sign_bit(x)); }

fn cos_f32(x: f32) -> f32 { return sine(x, 1u); }

fn sigmoid_f32(x: f32) -> f32 {
  let small = exp_f32(-abs(x));
  return select(select(1.0, small, sign_bit(x) != 0u) / (1.0 + small), x, is_nan(x));
}

// The size of `x`, up to `most`.
fn capped(x: f32, most: f32) -> f32 { return bitcast<f32>(min(magnitude_bits(x), bitcast<u32>(most))); }

fn tanh_f32(x: f32) -> f32 {
  let size = capped(x, 10.0);
  let square = size * size;
  let highest = fma(fma(-1382.0 / 155925.0, square, 62.0 / 2835.0), square, -17.0 / 315.0);
  let series = fma(fma(fma(highest, square, 2.0 / 15.0), square, -1.0 / 3.0), square, 1.0);
  let decay = exp(-2.0 * size);
  return select(with_sign(select((1.0 - decay) / (1.0 + decay), size * series, size < 0.35), sign_bit(x)), x, is_nan(x));
}

// A minimax fit up to 3.92, beyond which the result rounds to one.
fn erf_f32(x: f32) -> f32 {
  let size = capped(x, 3.92);
  let s = size * size;
  let above = fma(fma(fma(fma(fma(2.0500859e-6, s, 2.8488348e-4), s, 3.7656417e-3), s, 0.0527488), s, 0.19040702), s, 1.1283792);
  let below = fma(fma(fma(fma(fma(3.809174e-5, s, 1.1625419e-3), s, 0.014969266), s, 0.114109345), s, 0.50207657), s, 1.0);
  return select(with_sign(select(min(size * (above / below), 1.0), 1.0, size == 3.92), sign_bit(x)), x, is_nan(x));
}
