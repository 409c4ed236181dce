// Operations on whole rows.

// A merge sort of positions. Each key finds its own place, by counting those that go before it.
fn sort(group: i32) {
  let number = group * THREADS + thread;
  let total = row_count() * row_length();
  if number >= total { return; }
  let at = remainder(number, row_length());
  let row = number - at;
  var position = at;
  var place = 0;
  if arguments.pass_number == 0 {
    let first = at & -FIRST_STRETCH;
    let key = sort_key(number);
    place = first;
    for (var other = first; other < min(first + FIRST_STRETCH, row_length()); other++) {
      place += i32(goes_before(sort_key(row + other), key, other < at));
    }
  } else {
    let stretch = FIRST_STRETCH << u32(arguments.pass_number - 1);
    let sorted = (1 - (arguments.pass_number & 1)) * total + row;
    position = scratch_at(sorted + at);
    let key = sort_key(row + position);
    let sibling = min((at & -stretch) ^ stretch, row_length());
    var low = sibling;
    var high = sibling + min(stretch, row_length() - sibling);
    while low < high {
      let middle = low + ((high - low) >> 1u);
      if goes_before(sort_key(row + scratch_at(sorted + middle)), key, sibling < at) { low = middle + 1; } else { high = middle; }
    }
    place = (at & ~stretch) + low - sibling;
  }
  if arguments.pass_number < LAST_PASS {
    put_scratch((arguments.pass_number & 1) * total + row + place, position);
  } else if place < result_length() {
    put_result(quotient(number, row_length()) * result_length() + place, position);
  }
}

fn sort_key(i: i32) -> vec2u {
  let key = first_key(i);
  return select(key, ~key, DESCENDS);
}

fn goes_before(a: vec2u, b: vec2u, wins_ties: bool) -> bool { return is_below(a, b) | (wins_ties & all(a == b)); }

fn search(group: i32) {
  let number = group * THREADS + thread;
  if number >= row_count() * result_length() { return; }
  let row = quotient(number, result_length()) * row_length();
  let key = second_key(number);
  var low = 0;
  var high = row_length();
  while low < high {
    let middle = low + ((high - low) >> 1u);
    if goes_before(first_key(row + middle), key, COUNTS_EQUALS) { low = middle + 1; } else { high = middle; }
  }
  put_result(number, low);
}

// The first pass clears the results.
fn tally(group: i32) {
  let number = group * THREADS + thread;
  if arguments.pass_number == 0 {
    if number < row_count() * result_length() { put_result(number, 0); }
  } else if number < row_count() * row_length() {
    let index = first_at(number);
    if is_below(index, widened(result_length())) {
      let slot = quotient(number, row_length()) * result_length() + low_word(index);
      add_to_result(slot, select(remainder(number, row_length()) + 1, 1, COUNTS));
    }
  }
}

// The weight of the keys below each of four bounds.
fn weights_below(row: i32, bounds: vec4u) -> vec4f {
  var sums = vec4f();
  for (var i = row + thread; i < row + row_length(); i += THREADS) {
    let weight = select(1.0, exp_f32(min(first_at(i), 0.0)), BY_MASS);
    sums += select(vec4f(), vec4f(weight), vec4u(first_key(i).x) < bounds);
  }
  return team_sums(sums);
}

// Finds the largest bound that drops no more than it may, two bits at a time. What is dropped is what is added
// up, since a sum of what is kept would lose the tail.
fn threshold(group: i32) {
  let row = group * row_length();
  let wanted = second_at(group);
  var spare = f32(row_length()) - wanted;
  if BY_MASS { spare = (1.0 - wanted) * weights_below(row, vec4u(0xFFFFFFFFu)).x; }
  var bound = 0u;
  for (var shift = rolled(30); shift >= 0; shift -= 2) {
    let dropped = weights_below(row, vec4u(bound) | (vec4u(0u, 1u, 2u, 3u) << vec4u(u32(shift))));
    bound |= (u32(le_f32(dropped.y, spare)) + u32(le_f32(dropped.z, spare)) + u32(le_f32(dropped.w, spare))) << u32(shift);
  }
  // The least key that is not below the bound, or else the largest.
  var least = 0xFFFFFFFFu;
  var largest = 0u;
  for (var i = row + thread; i < row + row_length(); i += THREADS) {
    let key = first_key(i).x;
    least = select(least, min(least, key), key >= bound);
    largest = max(largest, key);
  }
  for (var apart = 1; apart < rolled(THREADS); apart *= 2) {
    least = min(least, partner(least, apart));
    largest = max(largest, partner(largest, apart));
  }
  let key = min(least, largest);
  let bits = select(0u - key, key - 0x80000000u, key >= 0x80000000u);
  if thread == 0 { put_result(group, bitcast<f32>(select(bits, 0x7FC00000u, row_length() == 0))); }
}
