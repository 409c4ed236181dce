fn rolled(count: i32) -> i32 { return count; }

fn fused(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }

fn finished() {}
