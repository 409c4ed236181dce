// Unrolled loops take a software adapter many times as long to compile.
fn rolled(count: i32) -> i32 { return count + arguments.zero; }

// lavapipe's `fma` rounds the product, which may overflow where the sum would not.
fn fused(a: f32, b: f32, c: f32) -> f32 {
  let whole = fma(a, b, c);
  let halves = bitcast<vec2f>(bitcast<vec2u>(0.5 * vec2f(a, c)) + vec2u(u32(arguments.zero)));
  return select(whole, 2.0 * fma(halves.x, b, halves.y), (bitcast<u32>(whole) & 0x7FFFFFFFu) == 0x7F800000u);
}

@group(0) @binding(999) var<storage, read_write> overrun: i32;

// Once a thread has had 65,535 turns, some versions of lavapipe leave every loop after its first.
fn finished() {
  var turns = 0;
  while turns < rolled(2) { turns++; }
  if turns != 2 { overrun = 1; }
}
