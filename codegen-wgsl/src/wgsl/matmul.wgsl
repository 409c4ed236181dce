// One tile of one part of one product, and its epilogue.

const DEEP_RUNS = DEPTH / 4;

alias Sums = array<mat4x4f, BLOCKS * BLOCKS>;

const LEFT_TURNS = TILE_ROWS * DEEP_RUNS / THREADS;

const RIGHT_TURNS = TILE_COLS * DEEP_RUNS / THREADS;

// A thread's share of the next tiles, which is on its way while these are multiplied.
struct Fetched {
  left: array<vec4f, LEFT_TURNS>,
  right: array<vec4f, RIGHT_TURNS>,
}

// The row and the run of a tile that a thread moves on this turn.
fn own_run(turn: i32, lines: i32, runs_deep: bool) -> vec2i {
  let runs = select(lines / 4, DEEP_RUNS, runs_deep);
  return vec2i(quotient(turn * THREADS + thread, runs), remainder(turn * THREADS + thread, runs));
}

fn tile_corner(first_line: i32, first: i32, runs_deep: bool) -> vec2i {
  return select(vec2i(first, first_line >> 2u), vec2i(first_line, first >> 2u), runs_deep);
}

fn fetch(matrices: vec2i, first_row: i32, first_col: i32, first: i32) -> Fetched {
  var fetched = Fetched();
  for (var turn = 0; turn < rolled(LEFT_TURNS); turn++) {
    let at = tile_corner(first_row, first, LEFT_RUNS_DEEP) + own_run(turn, TILE_ROWS, LEFT_RUNS_DEEP);
    fetched.left[turn] = left_run(matrices.x, at.x, at.y);
  }
  for (var turn = 0; turn < rolled(RIGHT_TURNS); turn++) {
    let at = tile_corner(first_col, first, RIGHT_RUNS_DEEP) + own_run(turn, TILE_COLS, RIGHT_RUNS_DEEP);
    fetched.right[turn] = right_run(matrices.y, at.x, at.y);
  }
  return fetched;
}

fn tile_place(at: vec2i, pitch: i32, runs_deep: bool) -> i32 {
  return select(at.x * pitch + at.y, deep_place(at.x, at.y, pitch), runs_deep);
}

fn stage(fetched: ptr<function, Fetched>) {
  for (var turn = 0; turn < LEFT_TURNS; turn++) {
    left_tile[tile_place(own_run(turn, TILE_ROWS, LEFT_RUNS_DEEP), LEFT_PITCH, LEFT_RUNS_DEEP)] = Staged((*fetched).left[turn]);
  }
  for (var turn = 0; turn < RIGHT_TURNS; turn++) {
    right_tile[tile_place(own_run(turn, TILE_COLS, RIGHT_RUNS_DEEP), RIGHT_PITCH, RIGHT_RUNS_DEEP)] = Staged((*fetched).right[turn]);
  }
}

fn add_tiles(sums: ptr<function, Sums>) {
  for (var number = 0; number < rolled(DEEP_RUNS); number++) {
    for (var i = 0; i < BLOCKS; i++) {
      let a = left_block(number, i * THREADS_DOWN + thread_row(), LEFT_RUNS_DEEP);
      for (var j = 0; j < BLOCKS; j++) {
        let b = right_block(number, j * THREADS_ACROSS + thread_col(), RIGHT_RUNS_DEEP);
        (*sums)[i * BLOCKS + j] = plus_product((*sums)[i * BLOCKS + j], a, b);
      }
    }
  }
}

fn multiply(group: i32) {
  let across = count_of(col_count(), TILE_COLS);
  let down = count_of(row_count(), TILE_ROWS);
  let first_col = remainder(group, across) * TILE_COLS;
  let first_row = remainder(quotient(group, across), down) * TILE_ROWS;
  let part = quotient(group, across * down);
  let batch = remainder(part, batch_count());
  let share = count_of(depth(), DEPTH * SPLITS) * DEPTH;
  let start = quotient(part, batch_count()) * share;
  // The right matrices whose products are added up.
  var matrices = vec2i(batch, batch + 1);
  if BY_ROWS {
    let owner = uniformly(max(table_entry(batch), 0));
    matrices = vec2i(owner, min(owner + 1, right_count()));
  } else if BY_SUMS {
    matrices = vec2i(uniformly(table_entry(batch)), uniformly(table_entry(batch + 1)));
  }
  var sums = Sums();
  for (var matrix = matrices.x; matrix < matrices.y; matrix++) {
    let end = min(start + share, depth());
    if start >= end { continue; }
    let pair = vec2i(select(batch, matrix, BY_SUMS), matrix);
    var fetched = fetch(pair, first_row, first_col, start);
    for (var first = start; first < end; first += DEPTH) {
      workgroupBarrier();
      stage(&fetched);
      workgroupBarrier();
      fetched = fetch(pair, first_row, first_col, first + DEPTH);
      add_tiles(&sums);
    }
  }
  // A copy, so that the sums stay in registers even if a long epilogue keeps this loop from being unrolled.
  var results = sums;
  for (var i = 0; i < rolled(4 * BLOCKS * BLOCKS); i++) {
    let block = vec2i(quotient(i >> 2u, BLOCKS), remainder(i >> 2u, BLOCKS));
    let row = first_row + 4 * (block.x * THREADS_DOWN + thread_row()) + (i & 3);
    finish(part, row, (first_col >> 2u) + block.y * THREADS_ACROSS + thread_col(), results[i >> 2u][i & 3]);
  }
}
