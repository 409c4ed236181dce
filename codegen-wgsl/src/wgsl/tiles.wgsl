// Two tiles in workgroup memory, `DEPTH` deep, which threads multiply in blocks of 4 × 4.
//
// A tile holds runs of four elements, as they lie in memory: along a line's depth, or across four lines. Either
// way a block is four runs in one column of the tile, so it is transposed in registers, where that is free.

// One more than a row holds, so that the runs of a block are in different banks.
const LEFT_PITCH = TILE_ROWS / 4 + 1;

const RIGHT_PITCH = TILE_COLS / 4 + 1;

var<workgroup> left_tile: array<Staged, DEPTH * LEFT_PITCH>;

var<workgroup> right_tile: array<Staged, DEPTH * RIGHT_PITCH>;

const THREADS_ACROSS = TILE_COLS / 4 / BLOCKS;

const THREADS_DOWN = TILE_ROWS / 4 / BLOCKS;

fn thread_row() -> i32 { return quotient(thread, THREADS_ACROSS); }

fn thread_col() -> i32 { return remainder(thread, THREADS_ACROSS); }

// Where a line's run along the depth goes.
fn deep_place(line: i32, number: i32, pitch: i32) -> i32 { return (4 * number + (line & 3)) * pitch + (line >> 2u); }

// A vector of four lines for each of four depths.
fn left_block(number: i32, lines: i32, runs_deep: bool) -> mat4x4f {
  let at = 4 * number * LEFT_PITCH + lines;
  let block = mat4x4f(vec4f(left_tile[at]), vec4f(left_tile[at + LEFT_PITCH]), vec4f(left_tile[at + 2 * LEFT_PITCH]),
                      vec4f(left_tile[at + 3 * LEFT_PITCH]));
  if runs_deep { return transpose(block); }
  return block;
}

fn right_block(number: i32, lines: i32, runs_deep: bool) -> mat4x4f {
  let at = 4 * number * RIGHT_PITCH + lines;
  let block = mat4x4f(vec4f(right_tile[at]), vec4f(right_tile[at + RIGHT_PITCH]), vec4f(right_tile[at + 2 * RIGHT_PITCH]),
                      vec4f(right_tile[at + 3 * RIGHT_PITCH]));
  if runs_deep { return transpose(block); }
  return block;
}

fn plus_outer(sums: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
  return mat4x4f(fma(a.xxxx, b, sums[0]), fma(a.yyyy, b, sums[1]), fma(a.zzzz, b, sums[2]), fma(a.wwww, b, sums[3]));
}

// `sums` has a vector for each row.
fn plus_product(sums: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
  return plus_outer(plus_outer(plus_outer(plus_outer(sums, a[0], b[0]), a[1], b[1]), a[2], b[2]), a[3], b[3]);
}
