// The same as `workgroup.wgsl`, with shuffles for threads of one subgroup. Sums keep their order.

var<private> thread: i32;

var<private> subgroup_width: i32;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(subgroup_id) subgroup: u32,
        @builtin(subgroup_size) width: u32, @builtin(subgroup_invocation_id) lane: u32, @builtin(num_subgroups) count: u32,
        @builtin(local_invocation_index) own: u32) {
  // An adapter may leave subgroups partly empty.
  let are_full = count == 1u || count * width == u32(THREADS);
  thread = i32(select(own, subgroup * width + lane, are_full));
  subgroup_width = select(1, i32(width), are_full);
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
