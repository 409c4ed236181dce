// Tiled attention and its gradients. A workgroup owns 32 queries or keys, and walks the others 32 at a time.
// A thread has 4 × 4 of a tile's scores, and for its four rows one run in each 32 columns of the results.

const SIDE = 32;

const QUERIES = 0;

const KEYS = 1;

const VALUES = 2;

const GRADIENTS = 3;

const CHUNKS = (max(WIDTH, VALUE_WIDTH) + SIDE - 1) / SIDE;

alias Rows = array<mat4x4f, CHUNKS>;

fn chunks_of(tensor: i32) -> i32 { return count_of(select(VALUE_WIDTH, WIDTH, tensor <= KEYS), SIDE); }

fn run_of(tensor: i32, head: i32, row: i32, number: i32) -> vec4f {
  if tensor == QUERIES { return query_run(head, row, number); }
  if tensor == KEYS { return key_run(head, row, number); }
  if tensor == VALUES { return value_run(head, row, number); }
  return gradient_run(head, row, number);
}

// The products of 32 rows of one tensor with 32 of another.
fn dots(head: i32, own: i32, own_first: i32, other: i32, other_first: i32) -> mat4x4f {
  var sums = mat4x4f();
  for (var chunk = 0; chunk < rolled(chunks_of(own)); chunk++) {
    workgroupBarrier();
    for (var turn = 0; turn < rolled(4); turn++) {
      let line = 8 * turn + thread_row();
      let place = deep_place(line, thread_col(), LEFT_PITCH);
      left_tile[place] = run_of(own, head, own_first + line, 8 * chunk + thread_col());
      right_tile[place] = run_of(other, head, other_first + line, 8 * chunk + thread_col());
    }
    workgroupBarrier();
    for (var number = 0; number < rolled(8); number++) {
      sums = plus_product(sums, left_block(number, thread_row(), true), right_block(number, thread_col(), true));
    }
  }
  return sums;
}

// Adds a tile of weights times 32 rows of a tensor.
fn add_weighted(sums: ptr<function, Rows>, weights: mat4x4f, head: i32, tensor: i32, first: i32) {
  for (var chunk = 0; chunk < rolled(chunks_of(tensor)); chunk++) {
    workgroupBarrier();
    for (var turn = 0; turn < rolled(4); turn++) {
      if chunk == 0 { left_tile[deep_place(4 * thread_row() + turn, thread_col(), LEFT_PITCH)] = weights[turn]; }
      let line = 8 * turn + thread_row();
      right_tile[line * RIGHT_PITCH + thread_col()] = run_of(tensor, head, first + line, 8 * chunk + thread_col());
    }
    workgroupBarrier();
    var block = (*sums)[chunk];
    for (var number = 0; number < rolled(8); number++) {
      block = plus_product(block, left_block(number, thread_row(), true), right_block(number, thread_col(), false));
    }
    (*sums)[chunk] = block;
  }
}

fn is_skipped(head: i32, first_query: i32, first_key: i32) -> bool {
  if !HAS_TILES { return false; }
  return uniformly(i32(tiles_at(head, quotient(first_query, MASK_TILE), quotient(first_key, MASK_TILE), 0.0))) == 0;
}

// A workgroup's head, and its first position among `count`.
fn own_tile(group: i32, count: i32) -> vec2i {
  let tiles = count_of(count, SIDE);
  return vec2i(quotient(group, tiles), remainder(group, tiles) * SIDE);
}

fn attend(group: i32) {
  let tile = own_tile(group, query_count());
  let head = tile.x;
  let top = tile.y + 4 * thread_row();
  let end = begin(head, tile.y + SIDE);
  var peaks = vec4f(LOWEST);
  var totals = vec4f();
  var results = Rows();
  for (var first = 0; first < end; first += SIDE) {
    if is_skipped(head, tile.y, first) { continue; }
    var scores = dots(head, QUERIES, tile.y, KEYS, first);
    let left = first + 4 * thread_col();
    var next = peaks;
    for (var i = 0; i < rolled(4); i++) {
      for (var j = 0; j < rolled(4); j++) {
        scores[i][j] = score_of(head, top + i, left + j, scores[i][j]);
        next[i] = higher(next[i], scores[i][j]);
      }
    }
    next = team_peaks(next);
    for (var i = 0; i < rolled(4); i++) {
      let kept = exp_f32(peaks[i] - next[i]);
      totals[i] *= kept;
      for (var chunk = 0; chunk < rolled(CHUNKS); chunk++) { results[chunk][i] *= kept; }
      for (var j = 0; j < rolled(4); j++) {
        let weight = weight_of(scores[i][j], next[i]);
        totals[i] += weight;
        scores[i][j] = weight * factor_of(head, top + i, left + j);
      }
    }
    peaks = next;
    add_weighted(&results, scores, head, VALUES, first);
  }
  totals = team_sums(totals);
  for (var i = 0; i < rolled(4); i++) {
    let factor = conclude(head, top + i, peaks[i], totals[i], thread_col() == 0);
    for (var chunk = 0; chunk < rolled(CHUNKS); chunk++) { put_result(head, top + i, 8 * chunk + thread_col(), results[chunk][i] * factor); }
  }
}

// A value's weight, and the gradients of the score and of the product. `pull` is the value's product with the
// result's gradient, and `delta` is the result's.
fn pulled_back(head: i32, query: i32, key: i32, product: f32, pull: f32, delta: f32) -> vec3f {
  let score = score_of(head, query, key, product);
  if is_hidden(score) { return vec3f(); }
  let at = (head * query_count() + query) * LSE_PARTS;
  var weight = weight_of(score, lse_at(at));
  if HAS_SCORE { weight *= exp_f32(-lse_at(at + 1)); }
  let factor = factor_of(head, query, key);
  let d_score = weight * fma(pull, factor, -delta);
  return vec3f(weight * factor, d_score, d_score * slope_at(head, query, key, product) * scale());
}

fn query_gradients(group: i32) {
  let tile = own_tile(group, query_count());
  let head = tile.x;
  let top = tile.y + 4 * thread_row();
  let end = begin(head, tile.y + SIDE);
  var deltas = vec4f();
  for (var i = 0; i < rolled(4); i++) {
    for (var number = thread_col(); 4 * number < VALUE_WIDTH; number += 8) {
      deltas[i] += dot(gradient_run(head, top + i, number), result_run(head, top + i, number));
    }
  }
  deltas = team_sums(deltas);
  if thread_col() < 4 && top + thread_col() < query_count() {
    put_delta(head * query_count() + top + thread_col(), deltas[thread_col()]);
  }
  var sums = Rows();
  for (var first = 0; first < end; first += SIDE) {
    if is_skipped(head, tile.y, first) { continue; }
    var products = dots(head, QUERIES, tile.y, KEYS, first);
    var pulls = dots(head, GRADIENTS, tile.y, VALUES, first);
    for (var i = 0; i < rolled(4); i++) {
      for (var j = 0; j < rolled(4); j++) {
        let key = first + 4 * thread_col() + j;
        let back = pulled_back(head, top + i, key, products[i][j], pulls[i][j], deltas[i]);
        if top + i < query_count() && key < key_count() { put_d_score((head * query_count() + top + i) * key_count() + key, back.y); }
        products[i][j] = back.z;
      }
    }
    add_weighted(&sums, products, head, KEYS, first);
  }
  for (var i = 0; i < rolled(4); i++) {
    for (var chunk = 0; chunk < rolled(CHUNKS); chunk++) { put_dq(head, top + i, 8 * chunk + thread_col(), sums[chunk][i]); }
  }
}

// Here a workgroup's head is one of the keys', and it walks the queries of all that share it.
fn key_gradients(group: i32) {
  let tile = own_tile(group, key_count());
  let top = tile.y + 4 * thread_row();
  let end = begin(tile.x * SHARERS, query_count());
  let start = select(0, tile.y, IS_CAUSAL && !HAS_START);
  var key_sums = Rows();
  var value_sums = Rows();
  for (var head = tile.x * SHARERS; head < (tile.x + 1) * SHARERS && tile.y < end; head++) {
    for (var first = start; first < query_count(); first += SIDE) {
      if is_skipped(head, first, tile.y) { continue; }
      var products = dots(head, KEYS, tile.y, QUERIES, first);
      var pulls = dots(head, VALUES, tile.y, GRADIENTS, first);
      for (var j = 0; j < rolled(4); j++) {
        let query = first + 4 * thread_col() + j;
        let delta = delta_at(head * query_count() + min(query, query_count() - 1));
        for (var i = 0; i < rolled(4); i++) {
          let back = pulled_back(head, query, top + i, products[i][j], pulls[i][j], delta);
          pulls[i][j] = back.x;
          products[i][j] = back.z;
        }
      }
      add_weighted(&value_sums, pulls, head, GRADIENTS, first);
      add_weighted(&key_sums, products, head, QUERIES, first);
    }
  }
  for (var i = 0; i < rolled(4); i++) {
    for (var chunk = 0; chunk < rolled(CHUNKS); chunk++) {
      put_dk(tile.x, top + i, 8 * chunk + thread_col(), key_sums[chunk][i]);
      put_dv(tile.x, top + i, 8 * chunk + thread_col(), value_sums[chunk][i]);
    }
  }
}

// The forward pass has none. The backward pass declares its own.
fn gradient_run(head: i32, row: i32, number: i32) -> vec4f { return vec4f(); }
