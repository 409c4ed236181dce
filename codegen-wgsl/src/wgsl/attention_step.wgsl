// One query. Each thread scores one key of a stretch, and then adds up one run of some of its values.

const KEY_RUNS = (WIDTH + 3) / 4;

const VALUE_RUNS = (VALUE_WIDTH + 3) / 4;

// How many threads share each run of the result.
const ADDERS = THREADS / VALUE_RUNS;

var<workgroup> own_query: array<vec4f, KEY_RUNS>;

var<workgroup> weights: array<f32, THREADS>;

var<workgroup> partial_results: array<vec4f, THREADS>;

fn attend_once(group: i32) {
  let head = quotient(group, query_count());
  let query = remainder(group, query_count());
  for (var number = thread; number < rolled(KEY_RUNS); number += THREADS) { own_query[number] = query_run(head, query, number); }
  let end = begin(head, query + 1);
  let adder = quotient(thread, VALUE_RUNS);
  var peak = LOWEST;
  var total = 0.0;
  var result = vec4f();
  for (var first = 0; first < end; first += THREADS) {
    workgroupBarrier();
    let key = first + thread;
    var products = vec4f();
    if key < end {
      let at = holder(head, key);
      for (var number = 0; number < rolled(KEY_RUNS); number++) { products = fma(own_query[number], held_key_run(at.x, at.y, number), products); }
    }
    let score = score_of(head, query, key, products.x + products.y + products.z + products.w);
    var next = higher(peak, score);
    for (var apart = 1; apart < rolled(THREADS); apart *= 2) { next = max(next, partner_f32(next, apart)); }
    let weight = weight_of(score, next);
    let kept = exp_f32(peak - next);
    total = fma(total, kept, weight);
    result *= kept;
    peak = next;
    weights[thread] = weight * factor_of(head, query, key);
    workgroupBarrier();
    if adder < ADDERS {
      // The last key stands in for those past the end, whose weights are zeros. Without a branch, loads overlap.
      for (var turn = 0; turn < rolled((THREADS + ADDERS - 1) / ADDERS); turn++) {
        let own = turn * ADDERS + adder;
        let at = holder(head, min(first + own, end - 1));
        let values = held_value_run(at.x, at.y, remainder(thread, VALUE_RUNS));
        let share = select(0.0, weights[min(own, THREADS - 1)], own < THREADS);
        result = select(fma(vec4f(share), values, result), result, is_zero(share));
      }
    }
  }
  for (var apart = 1; apart < rolled(THREADS); apart *= 2) { total += partner_f32(total, apart); }
  partial_results[thread] = result;
  workgroupBarrier();
  if thread < VALUE_RUNS {
    for (var other = 1; other < rolled(ADDERS); other++) { result += partial_results[other * VALUE_RUNS + thread]; }
    put_result(head, query, thread, result * conclude(head, query, peak, total, thread == 0));
  }
}
