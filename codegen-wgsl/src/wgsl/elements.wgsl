// Elements as parts of a word in memory, and conversions between types.

fn unpack_f32(word: i32, part: i32) -> f32 { return bitcast<f32>(word); }

fn pack_f32(x: f32, part: i32) -> i32 { return bitcast<i32>(x); }

fn unpack_i32(word: i32, part: i32) -> i32 { return word; }

fn pack_i32(x: i32, part: i32) -> i32 { return x; }

fn unpack_u8(word: i32, part: i32) -> i32 { return (word >> u32(8 * part)) & 0xFF; }

fn pack_u8(x: i32, part: i32) -> i32 { return (x & 0xFF) << u32(8 * part); }

fn unpack_i8(word: i32, part: i32) -> i32 { return (word << u32(24 - 8 * part)) >> 24u; }

fn pack_i8(x: i32, part: i32) -> i32 { return pack_u8(x, part); }

fn unpack_bool(word: i32, part: i32) -> bool { return unpack_u8(word, part) != 0; }

fn pack_bool(x: bool, part: i32) -> i32 { return pack_u8(i32(x), part); }

fn unpack_bf16(word: i32, part: i32) -> f32 { return bitcast<f32>(select(word << 16u, word & -65536, part == 1)); }

fn pack_bf16(x: f32, part: i32) -> i32 { return i32(bitcast<u32>(rounded_bf16(x)) >> u32(16 - 16 * part)); }

fn rounded_bf16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  return bitcast<f32>(select(bits + 0x7FFFu + ((bits >> 16u) & 1u), bits | 0x400000u, is_nan(x)) & 0xFFFF0000u);
}

// WGSL's own conversions may round either way, and lose subnormal numbers and infinities.
fn unpack_f16(word: i32, part: i32) -> f32 {
  let bits = u32(word) >> u32(16 * part);
  let size = bits & 0x7FFFu;
  let usual = (size << 13u) + select(0x70000000u, 0x38000000u, size < 0x7C00u);
  return bitcast<f32>(select(usual, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn pack_f16(x: f32, part: i32) -> i32 {
  let size = magnitude_bits(x);
  var bits = min((size - 0x38000000u + 0xFFFu + ((size >> 13u) & 1u)) >> 13u, 0x7C00u);
  if size < 0x38800000u { bits = u32(round(abs(x) * 0x1p24f)); }
  bits = select(bits, 0x7E00u, is_nan(x)) | (sign_bit(x) >> 16u);
  return i32(bits << u32(16 * part));
}

fn rounded_f16(x: f32) -> f32 { return unpack_f16(pack_f16(x, 0), 0); }

fn nearest_f32(x: vec2u) -> f32 {
  let size = abs_i64(x);
  // The top 32 bits, of which the last says whether any are set below them.
  let spare = countLeadingZeros(size.y);
  let top = shifted_up(size, spare);
  let value = f32(top.y | u32(top.x != 0u)) * two_to_the(32 - i32(spare));
  return select(value, -value, is_negative(x));
}

fn truncated_to_i64(x: f32) -> vec2u {
  let exponent = exponent_of(x);
  if is_nan(x) { return vec2u(); }
  if exponent >= 63 { return select(vec2u(0xFFFFFFFFu, 0x7FFFFFFFu), vec2u(0u, 0x80000000u), sign_bit(x) != 0u); }
  let size = shifted_up(vec2u(mantissa_of(x) >> u32(clamp(23 - exponent, 0, 31)), 0u), u32(max(exponent - 23, 0)));
  return select(size, neg_i64(size), sign_bit(x) != 0u);
}

// Keys that compare as unsigned integers. NaN is the largest, and the zeros are equal.
fn ordered_f32(x: f32) -> vec2u {
  let size = magnitude_bits(x);
  return vec2u(select(select(0x80000000u + size, 0x80000000u - size, sign_bit(x) != 0u), 0xFFFFFFFFu, is_nan(x)), 0u);
}

fn ordered_i32(x: i32) -> vec2u { return vec2u(u32(x) ^ 0x80000000u, 0u); }

fn ordered_i64(x: vec2u) -> vec2u { return x ^ vec2u(0u, 0x80000000u); }
