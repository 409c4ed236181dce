// Reductions over a team of `TEAM` threads that lie `TEAM_STRIDE` apart. Each thread gets the same bits.
// Every thread of the workgroup must call them.

var<workgroup> mail: array<u32, THREADS>;

fn by_mail(x: u32, apart: i32) -> u32 {
  workgroupBarrier();
  mail[thread] = x;
  workgroupBarrier();
  return mail[thread ^ apart];
}

var<workgroup> parcels: array<vec4f, THREADS>;

fn four_by_mail(x: vec4f, apart: i32) -> vec4f {
  workgroupBarrier();
  parcels[thread] = x;
  workgroupBarrier();
  return parcels[thread ^ apart];
}

fn partner_f32(x: f32, apart: i32) -> f32 { return bitcast<f32>(partner(bitcast<u32>(x), apart)); }

fn partner_i64(x: vec2u, apart: i32) -> vec2u { return vec2u(partner(x.x, apart), partner(x.y, apart)); }

fn partner_i32(x: i32, apart: i32) -> i32 { return i32(partner(u32(x), apart)); }

fn partner_bool(x: bool, apart: i32) -> bool { return partner(u32(x), apart) != 0u; }

fn team_sums(x: vec4f) -> vec4f {
  var total = x;
  for (var apart = TEAM_STRIDE; apart < rolled(TEAM_STRIDE * TEAM); apart *= 2) { total += partners(total, apart); }
  return total;
}

// It may overlook a NaN.
fn team_peaks(x: vec4f) -> vec4f {
  var peak = x;
  for (var apart = TEAM_STRIDE; apart < rolled(TEAM_STRIDE * TEAM); apart *= 2) { peak = max(peak, partners(peak, apart)); }
  return peak;
}

var<workgroup> agreed: i32;

// A value that all threads have, in a form that may decide whether they reach a barrier.
fn uniformly(x: i32) -> i32 {
  if thread == 0 { agreed = x; }
  return workgroupUniformLoad(&agreed);
}
