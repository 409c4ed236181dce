// Where a shader starts, and how its threads exchange values, on any adapter.

var<private> thread: i32;

// The grid is folded, since an axis has at most 65,535 workgroups.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) own: u32) {
  thread = i32(own);
  let group = i32(id.y * grid.x + id.x);
  if group < arguments.groups { run(group); }
  finished();
}

// What the thread whose number differs by the bit `apart` holds.
fn partner(x: u32, apart: i32) -> u32 { return by_mail(x, apart); }

fn partners(x: vec4f, apart: i32) -> vec4f { return four_by_mail(x, apart); }
