// What attention's kernels share: which keys a query sees, and what becomes of their scores. `head` counts
// the query heads of all batches.

// The largest of no scores.
const LOWEST = -0x1.fffffep127f;

const LSE_PARTS = 1 + i32(HAS_SCORE);

// How far ahead of its own position a causal query sees.
var<private> lead: i32;

// The keys from here on are read as zeros, since a cache may hold anything there.
var<private> key_end: i32;

// Sets those two for queries below `query_end`, and gives the end.
fn begin(head: i32, query_end: i32) -> i32 {
  var start = 0;
  if HAS_START { start = uniformly(start_of(quotient(head, HEADS))); }
  let end = select(key_count(), clamp(min(query_end, query_count()) + start, 0, key_count()), IS_CAUSAL);
  lead = start;
  key_end = end;
  return end;
}

// Which of the matrices in memory holds a key, and in which row.
fn holder(head: i32, key: i32) -> vec2i {
  if !HAS_PAGE { return vec2i(head, key); }
  return vec2i(i32(page_at(head, 0, quotient(key, PAGE), 0.0)) * HEADS + remainder(head, HEADS), remainder(key, PAGE));
}

fn key_run(head: i32, key: i32, number: i32) -> vec4f {
  let at = holder(head, min(key, key_end - 1));
  return select(vec4f(), held_key_run(at.x, at.y, number), key < key_end);
}

fn value_run(head: i32, key: i32, number: i32) -> vec4f {
  let at = holder(head, min(key, key_end - 1));
  return select(vec4f(), held_value_run(at.x, at.y, number), key < key_end);
}

fn sees(head: i32, query: i32, key: i32) -> bool {
  if query >= query_count() || key >= key_end || (IS_CAUSAL && key > query + lead) { return false; }
  return is_kept(quotient(head, HEADS), key) && mask_at(head, query, key, 0.0) != 0.0;
}

// It is minus infinity if the key is hidden.
fn score_of(head: i32, query: i32, key: i32, product: f32) -> f32 {
  if !sees(head, query, key) { return special(0xFF800000u); }
  return select(product * scale(), score_at(head, query, key, product), HAS_SCORE);
}

fn is_hidden(score: f32) -> bool { return bitcast<u32>(score) == 0xFF800000u; }

fn higher(peak: f32, score: f32) -> f32 { return select(max(peak, score), peak, is_hidden(score)); }

fn weight_of(score: f32, peak: f32) -> f32 { return select(exp_f32(score - peak), 0.0, is_hidden(score)); }

fn factor_of(head: i32, query: i32, key: i32) -> f32 {
  return factor_at(head, min(query, query_count() - 1), min(key, key_count() - 1), 0.0);
}

// Adds the sink to a query's softmax, has one thread store its log-sum-exp, and gives what normalises its result.
fn conclude(head: i32, query: i32, own_peak: f32, own_total: f32, stores: bool) -> f32 {
  if query >= query_count() { return 0.0; }
  var peak = own_peak;
  var total = own_total;
  var share = 1.0;
  if HAS_SINK {
    let sink = sink_at(head, query, 0, 0.0);
    peak = higher(own_peak, sink);
    share = exp_f32(own_peak - peak);
    total = fma(total, share, weight_of(sink, peak));
  }
  let is_blind = is_zero(total);
  if stores {
    let at = (head * query_count() + query) * LSE_PARTS;
    let parts = select(vec2f(peak, log_f32(total)), vec2f(), is_blind);
    if HAS_SCORE {
      put_lse(at, parts.x);
      put_lse(at + 1, parts.y);
    } else {
      put_lse(at, parts.x + parts.y);
    }
  }
  return select(share / total, select(0.0, not_a_number(), IS_STRICT && key_count() > 0), is_blind);
}
