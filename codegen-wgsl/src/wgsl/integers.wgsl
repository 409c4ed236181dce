// Indices, and integers as the interpreter has them. An i64 is a `vec2u`, low word first.

// Of indices that are not negative.
fn quotient(a: i32, b: i32) -> i32 { return select(i32(u32(a) / max(u32(b), 1u)), 0, b == 0); }

fn remainder(a: i32, b: i32) -> i32 { return i32(u32(a) % max(u32(b), 1u)); }

fn floor_quotient(a: i32, b: i32) -> i32 {
  let sign_bits = a >> 31u;
  return select(quotient(a ^ sign_bits, b) ^ sign_bits, 0, b == 0);
}

fn floor_remainder(a: i32, b: i32) -> i32 { return select(a - floor_quotient(a, b) * b, 0, b == 0); }

fn count_of(size: i32, each: i32) -> i32 { return quotient(size + each - 1, each); }

fn shifted_right(x: i32, bits: i32) -> i32 { return i32(u32(x) >> u32(bits)); }

// Drivers disagree about signed division, so it is done on magnitudes.
fn div_i32(a: i32, b: i32) -> i32 {
  let size = quotient(abs(a), abs(b));
  return select(size, -size, (a ^ b) < 0);
}

fn rem_i32(a: i32, b: i32) -> i32 { return select(a - div_i32(a, b) * b, 0, b == 0); }

fn long_of(low: i32, high: i32) -> vec2u { return vec2u(u32(low), u32(high)); }

fn widened(x: i32) -> vec2u { return long_of(x, x >> 31u); }

fn low_word(x: vec2u) -> i32 { return i32(x.x); }

// The nearest index that still leaves room to add another to it.
fn saturated(x: vec2u) -> i32 { return low_word(max_i64(min_i64(x, widened(1 << 30)), widened(-(1 << 30)))); }

fn is_negative(x: vec2u) -> bool { return i32(x.y) < 0; }

fn is_below(a: vec2u, b: vec2u) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }

fn eq_i64(a: vec2u, b: vec2u) -> bool { return all(a == b); }

fn ne_i64(a: vec2u, b: vec2u) -> bool { return any(a != b); }

fn lt_i64(a: vec2u, b: vec2u) -> bool { return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x)); }

fn le_i64(a: vec2u, b: vec2u) -> bool { return !lt_i64(b, a); }

fn min_i64(a: vec2u, b: vec2u) -> vec2u { return select(b, a, lt_i64(a, b)); }

fn max_i64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_i64(a, b)); }

fn add_i64(a: vec2u, b: vec2u) -> vec2u {
  let low = a.x + b.x;
  return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn sub_i64(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn neg_i64(x: vec2u) -> vec2u { return sub_i64(vec2u(), x); }

fn abs_i64(x: vec2u) -> vec2u { return select(x, neg_i64(x), is_negative(x)); }

fn full_product(a: u32, b: u32) -> vec2u {
  let middle = (a >> 16u) * (b & 0xFFFFu) + (((a & 0xFFFFu) * (b & 0xFFFFu)) >> 16u);
  let other = (a & 0xFFFFu) * (b >> 16u) + (middle & 0xFFFFu);
  return vec2u(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

fn mul_i64(a: vec2u, b: vec2u) -> vec2u { return full_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x); }

// By fewer than 64 bits.
fn shifted_up(x: vec2u, bits: u32) -> vec2u {
  let near = vec2u(x.x << (bits & 31u), (x.y << (bits & 31u)) | ((x.x >> 1u) >> (~bits & 31u)));
  return select(near, vec2u(0u, near.x), bits >= 32u);
}

// By 1 to 31 bits.
fn shifted_down(x: vec2u, bits: u32) -> vec2u { return vec2u((x.x >> bits) | (x.y << (32u - bits)), x.y >> bits); }

fn div_i64(a: vec2u, b: vec2u) -> vec2u {
  var rest = abs_i64(a);
  let divisor = abs_i64(b);
  var size = vec2u(u32(quotient(i32(rest.x), i32(divisor.x))), 0u);
  if (rest.y | divisor.y) != 0u && any(divisor != vec2u()) {
    size = rest;
    rest = vec2u();
    for (var bit = 0; bit < 64 + arguments.zero; bit++) {
      rest = shifted_up(rest, 1u) | vec2u(size.y >> 31u, 0u);
      size = shifted_up(size, 1u);
      if !is_below(rest, divisor) {
        rest = sub_i64(rest, divisor);
        size.x |= 1u;
      }
    }
  }
  return select(size, neg_i64(size), is_negative(a ^ b));
}

fn rem_i64(a: vec2u, b: vec2u) -> vec2u { return select(sub_i64(a, mul_i64(div_i64(a, b), b)), vec2u(), all(b == vec2u())); }

// SplitMix64's output function.
fn mixed(x: vec2u) -> vec2u {
  var z = mul_i64(x ^ shifted_down(x, 30u), vec2u(0x1CE4E5B9u, 0xBF58476Du));
  z = mul_i64(z ^ shifted_down(z, 27u), vec2u(0x133111EBu, 0x94D049BBu));
  return z ^ shifted_down(z, 31u);
}

fn uniform_number(key: vec2u, stream: vec2u, counter: vec2u) -> f32 {
  let origin = mixed(add_i64(mixed(key), stream));
  return f32(mixed(add_i64(origin, mul_i64(counter, vec2u(0x7F4A7C15u, 0x9E3779B9u)))).y >> 8u) * 0x1p-24f;
}

fn is_sound() -> bool { return fault.y == 0u; }

fn check_index(check: i32, index: vec2u, bound: vec2u) {
  if !is_below(index, bound) { raise_fault(check, index); }
}

// The word is written in halves, by whoever first takes the counter after it. The host clears all of them.
fn raise_fault(check: i32, index: vec2u) {
  let limit = vec2u(0xFFFFFFFFu, 0x7FFFu);
  let kept = max_i64(min_i64(index, limit), neg_i64(limit));
  if atomicExchange(&fault[2], 1u) == 0u {
    atomicStore(&fault[0], kept.x);
    atomicStore(&fault[1], (u32(check + 1) << 16u) | (kept.y & 0xFFFFu));
  }
}
