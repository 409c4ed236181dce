// The same as `workgroup.wgsl`, with shuffles for threads of one subgroup. Sums keep their order.

var<private> thread: i32;

var<private> subgroup_width: i32;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(subgroup_id) subgroup: u32,
        @builtin(subgroup_size) width: u32, @builtin(subgroup_invocation_id) lane: u32) {
  thread = i32(subgroup * width + lane);
  subgroup_width = i32(width);
  let group = i32(id.y * grid.x + id.x);
  if group < arguments.groups { run(group); }
  finished();
}

fn partner(x: u32, apart: i32) -> u32 {
  if apart < subgroup_width { return subgroupShuffleXor(x, u32(apart)); }
  return by_mail(x, apart);
}

fn partners(x: vec4f, apart: i32) -> vec4f {
  if apart < subgroup_width { return subgroupShuffleXor(x, u32(apart)); }
  return four_by_mail(x, apart);
}
