// Unrolled loops take a software adapter many times as long to compile.
fn rolled(count: i32) -> i32 { return count + arguments.zero; }

@group(0) @binding(999) var<storage, read_write> overrun: i32;

// Once a thread has had 65,535 turns, some versions of lavapipe leave every loop after its first.
fn finished() {
  var turns = 0;
  while turns < rolled(2) { turns++; }
  if turns != 2 { overrun = 1; }
}
