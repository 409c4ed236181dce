// One tile of one part of one product, and its epilogue.

const DEEP_RUNS = DEPTH / 4;

fn stage_left(matrix: i32, first_row: i32, first: i32) {
  for (var turn = 0; turn < rolled(TILE_ROWS * DEEP_RUNS / THREADS); turn++) {
    let own = turn * THREADS + thread;
    if LEFT_RUNS_DEEP {
      let at = vec2i(quotient(own, DEEP_RUNS), remainder(own, DEEP_RUNS));
      left_tile[deep_place(at.x, at.y, LEFT_PITCH)] = Staged(left_run(matrix, first_row + at.x, (first >> 2u) + at.y));
    } else {
      let at = vec2i(quotient(own, TILE_ROWS / 4), remainder(own, TILE_ROWS / 4));
      left_tile[at.x * LEFT_PITCH + at.y] = Staged(left_run(matrix, first + at.x, (first_row >> 2u) + at.y));
    }
  }
}

fn stage_right(matrix: i32, first_col: i32, first: i32) {
  for (var turn = 0; turn < rolled(TILE_COLS * DEEP_RUNS / THREADS); turn++) {
    let own = turn * THREADS + thread;
    if RIGHT_RUNS_DEEP {
      let at = vec2i(quotient(own, DEEP_RUNS), remainder(own, DEEP_RUNS));
      right_tile[deep_place(at.x, at.y, RIGHT_PITCH)] = Staged(right_run(matrix, first_col + at.x, (first >> 2u) + at.y));
    } else {
      let at = vec2i(quotient(own, TILE_COLS / 4), remainder(own, TILE_COLS / 4));
      right_tile[at.x * RIGHT_PITCH + at.y] = Staged(right_run(matrix, first + at.x, (first_col >> 2u) + at.y));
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
  var sums = array<mat4x4f, BLOCKS * BLOCKS>();
  for (var matrix = matrices.x; matrix < matrices.y; matrix++) {
    for (var first = start; first < min(start + share, depth()); first += DEPTH) {
      workgroupBarrier();
      stage_left(select(batch, matrix, BY_SUMS), first_row, first);
      stage_right(matrix, first_col, first);
      workgroupBarrier();
      for (var number = 0; number < rolled(DEEP_RUNS); number++) {
        for (var i = 0; i < BLOCKS; i++) {
          let a = left_block(number, i * THREADS_DOWN + thread_row(), LEFT_RUNS_DEEP);
          for (var j = 0; j < BLOCKS; j++) {
            let b = right_block(number, j * THREADS_ACROSS + thread_col(), RIGHT_RUNS_DEEP);
            sums[i * BLOCKS + j] = plus_product(sums[i * BLOCKS + j], a, b);
          }
        }
      }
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
