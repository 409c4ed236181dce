// Scatters of rows of at most COLS elements, by integer atomics, whose order changes nothing. A kernel has
// the members that scatter.cuh asks for.
//
// A first pass finds each total's peak: the rank of its largest term if IS_MAX, which is then all, and
// otherwise the largest exponent. A second adds the terms in a fixed point that the peak sets, so a total
// keeps its precision however large the others are.

template <class Kernel>
struct NarrowScatter {
  using Index = typename Kernel::Index;
  static constexpr int COLS = Kernel::COLS, ITEMS = Kernel::ITEMS_EACH, STEP = 256 / COLS, ROUND = ITEMS * STEP;
  // A total's low SUM_BITS hold its sum plus HALF, so that no borrow reaches the exponent above them.
  // With the exponent of infinity they say instead which infinities there are, where NaN is both.
  static constexpr int SUM_BITS = 56;
  static constexpr u64 HALF = 1ull << (SUM_BITS - 1);
  const Kernel& kernel;
  const Sizes<Index> size = kernel.sizes();
  // The largest term has this many bits, so that all of them together stay below HALF.
  const int term_bits = SUM_BITS - 1 - (32 - __clz((int)size.k));

  TW_INLINE explicit NarrowScatter(const Kernel& kernel) : kernel(kernel) {}

  // The high word of a total that has had only the first pass, and only this term.
  static TW_INLINE unsigned peak_of(float term) {
    const unsigned bits = __float_as_uint(term);
    if constexpr (Kernel::IS_MAX) return term != term ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
    else return (greatest(bits >> 23 & 255, 1u) << 24) | (unsigned)(HALF >> 32);
  }

  static TW_INLINE unsigned infinities_of(float term) { return term != term ? 3 : term == TW_INFINITY ? 1 : term == -TW_INFINITY ? 2 : 0; }

  TW_INLINE u64 fixed(float term, unsigned peak) const {
    if (peak >> 24 == 255) return 0;
    const unsigned bits = __float_as_uint(term), exponent = bits >> 23 & 255;
    const u64 doubled = (u64)((bits & 0x7FFFFF) | (exponent > 0 ? 0x800000 : 0)) << (term_bits - 23);
    const u64 rounded = ((doubled >> least((peak >> 24) - greatest(exponent, 1u), 63u)) + 1) >> 1;
    return bits >> 31 ? 0 - rounded : rounded;
  }

  TW_INLINE float value_of(u64 total) const {
    const unsigned peak = total >> 32;
    if constexpr (Kernel::IS_MAX) return peak == 0 ? kernel.nothing() : float_of_rank(peak);
    const float sum = (i64)(total % (2 * HALF) - HALF);
    const float finite = sum * __uint_as_float((128 - term_bits) << 23) * __uint_as_float(peak >> 24 << 23);
    const float other = total % 4 == 1 ? TW_INFINITY : total % 4 == 2 ? -TW_INFINITY : __uint_as_float(0x7FFFFFFF);
    return peak == 0 ? 0.0f : peak >> 24 == 255 ? other : finite;
  }

  // A thread's share of a ROUND of rows. Each has a place among the totals of `slots` slots from `top`, or -1.
  struct Terms {
    Index places[ITEMS];
    float values[ITEMS][1];
  };

  TW_INLINE Terms read(Index batch, Index first, Index top, Index slots) const {
    Terms terms;
    Index rows[ITEMS];
    u64 named[ITEMS];
    const int col = threadIdx.x % COLS;
    EACH(i, ITEMS) {
      const Index row = first + i * STEP + threadIdx.x / COLS;
      rows[i] = row < size.k && col < size.n ? row : -1;
      named[i] = rows[i] >= 0 ? (u64)kernel.index(batch, row) - top : ~0ull;
    }
    kernel.source(batch, rows, col, terms.values);
    EACH(i, ITEMS) terms.places[i] = named[i] < (u64)slots ? (Index)named[i] * COLS + col : -1;
    return terms;
  }

  // Atomics on one address take turns, so lanes that have the same place as one of a few others give that
  // one their values, and are left with zero.
  template <class Op, class T>
  static TW_INLINE T merged(Index place, T value) {
    const int lane = threadIdx.x % 32;
    bool is_left = place >= 0;
    _Pragma("unroll 1") for (int probe = 0; probe < 32; probe += 8) {
      const int leader = probe + lane % COLS;
      const Index leaders = __shfl_sync(~0u, is_left ? place : -1, leader);
      const bool is_peer = is_left && place == leaders;
      if (__popc(__ballot_sync(~0u, is_peer)) <= 2 * COLS) continue;
      T all = is_peer ? value : 0;
      EACH(step, 5) if (1 << step >= COLS) all = Op::of(all, __shfl_xor_sync(~0u, all, 1 << step));
      if (is_peer) value = lane == leader ? all : 0, is_left = false;
    }
    return place >= 0 ? value : 0;
  }

  // Runs the epilogue on up to ROUND rows of the result. total(place) counts places from the first's.
  template <class Total>
  TW_INLINE void finish(Index first, Index end, Total total) const {
    constexpr int LANES = Kernel::LANES, GROUPS = (COLS + LANES - 1) / LANES, APART = 256 / GROUPS;
    constexpr int OWN = (ROUND + APART - 1) / APART;
    const int row = threadIdx.x / GROUPS, group = threadIdx.x % GROUPS;
    end = least<Index>(end, first + ROUND);
    typename Kernel::template Loads<OWN> loads;
    kernel.fetch(loads, first + row, APART, end, group);
    float totals[OWN][LANES];
    EACH(i, OWN) EACH(l, LANES) {
      totals[i][l] = l < COLS && first + row + i * APART < end ? total((row + i * APART) * COLS + group * LANES + l) : 0;
    }
    const auto accumulator = [&](int, int i, float (&values)[LANES]) { EACH(l, LANES) values[l] = totals[i][l]; };
    float no_sums[1][LANES];
    kernel.finish(loads, first + row, APART, end, group, accumulator, no_sums);
  }
};

// A block keeps the totals of TILE_SLOTS slots in shared memory, and looks through all rows. With IN_PARTS it
// looks through one of parts() stretches of them, and leaves its totals in scratch space for join_parts.
template <class Kernel>
TW_INLINE void scatter_in_block(const Kernel& kernel, int block) {
  using Own = NarrowScatter<Kernel>;
  using Index = typename Kernel::Index;
  constexpr int SLOTS = Kernel::TILE_SLOTS, SIZE = SLOTS * Own::COLS;
  // Shared memory adds only 32 bits at once.
  struct Shared { unsigned peaks[SIZE], low[SIZE], high[SIZE]; };
  Shared& shared = *(Shared*)ptx::dynamic_shared();
  const Own own(kernel);
  const int tiles = count_of<Index>(own.size.m, SLOTS), parts = kernel.parts();
  const int number = quotient(block, tiles), batch = quotient(number, parts), part = number - batch * parts;
  const Index top = (Index)(block - number * tiles) * SLOTS, slots = least<Index>(own.size.m - top, SLOTS);
  const int rounds = count_of<Index>(own.size.k, Own::ROUND);
  const Index start = quotient(part * rounds, parts) * Own::ROUND, end = quotient((part + 1) * rounds, parts) * Own::ROUND;
  for (int i = threadIdx.x; i < slots * Own::COLS; i += 256) shared.peaks[i] = shared.low[i] = shared.high[i] = 0;
  __syncthreads();
  for (Index first = start; first < end; first += Own::ROUND) {
    const auto terms = own.read(batch, first, top, slots);
    EACH(i, Own::ITEMS) if (terms.places[i] >= 0) atomicMax(&shared.peaks[terms.places[i]], Own::peak_of(terms.values[i][0]));
  }
  __syncthreads();
  for (Index first = start; !Kernel::IS_MAX && first < end; first += Own::ROUND) {
    const auto terms = own.read(batch, first, top, slots);
    EACH(i, Own::ITEMS) if (const int place = terms.places[i]; place >= 0) {
      if (const unsigned flags = Own::infinities_of(terms.values[i][0])) atomicOr(&shared.low[place], flags);
      const u64 term = own.fixed(terms.values[i][0], shared.peaks[place]);
      if (term != 0) atomicAdd(&shared.high[place], (unsigned)((term + atomicAdd(&shared.low[place], (unsigned)term)) >> 32));
    }
  }
  __syncthreads();
  const auto total = [&](int place) { return own.value_of((u64)(shared.peaks[place] + shared.high[place]) << 32 | shared.low[place]); };
  const Index base = batch * own.size.m + top;
  if constexpr (Kernel::IN_PARTS) {
    float* const partials = kernel.scratch() + ((i64)part * own.size.batch * own.size.m + base) * Own::COLS;
    for (int place = threadIdx.x; place < slots * Own::COLS; place += 256) partials[place] = total(place);
  } else {
    for (int first = 0; first < slots; first += Own::ROUND) {
      own.finish(base + first, base + slots, [&](int place) { return total(first * Own::COLS + place); });
    }
  }
}

// A block takes 32 totals, and each of its warps an eighth of their parts.
template <class Kernel>
TW_INLINE void join_parts(const Kernel& kernel, int block) {
  using Index = typename Kernel::Index;
  constexpr int ROWS = 32 / Kernel::COLS;
  const NarrowScatter<Kernel> own(kernel);
  float* const of_warps = (float*)ptx::dynamic_shared();
  const i64 count = (i64)own.size.batch * own.size.m * Kernel::COLS, place = (i64)block * 32 + threadIdx.x % 32;
  const int parts = place < count ? kernel.parts() : 0;
  float total = kernel.nothing();
  _Pragma("unroll 16") for (int part = threadIdx.x / 32; part < parts; part += 8) total = Kernel::Op::of(total, kernel.scratch()[part * count + place]);
  of_warps[threadIdx.x] = total;
  __syncthreads();
  const Index first = (Index)block * ROWS;
  own.finish(first, least<Index>(first + ROWS, own.size.batch * own.size.m), [&](int at) {
    float all = of_warps[at];
    EACH(warp, 7) all = Kernel::Op::of(all, of_warps[32 * (warp + 1) + at]);
    return all;
  });
}

// The rest keep all totals in scratch space. Each block takes a ROUND of slots or of rows.
template <class Kernel>
TW_INLINE void clear_totals(const Kernel& kernel, int block) {
  const i64 count = (i64)kernel.sizes().batch * kernel.sizes().m * Kernel::COLS;
  EACH(i, NarrowScatter<Kernel>::ITEMS) {
    const i64 at = ((i64)block * NarrowScatter<Kernel>::ITEMS + i) * 256 + threadIdx.x;
    if (at < count) ((u64*)kernel.scratch())[at] = 0;
  }
}

// The first pass, or with ADDS the second.
template <class Kernel>
TW_INLINE void send_terms(const Kernel& kernel, int block) {
  using Own = NarrowScatter<Kernel>;
  using Index = typename Kernel::Index;
  const Own own(kernel);
  const int rounds = count_of<Index>(own.size.k, Own::ROUND);
  const Index batch = quotient(block, rounds);
  const auto terms = own.read(batch, (block - batch * rounds) * Own::ROUND, 0, own.size.m);
  u64* const totals = (u64*)kernel.scratch() + (i64)batch * own.size.m * Own::COLS;
  const auto high_word = [&](int i) { return (unsigned*)(totals + terms.places[i]) + 1; };
  if constexpr (Kernel::ADDS) {
    // Other blocks are adding meanwhile, but not to the exponents.
    unsigned peaks[Own::ITEMS];
    EACH(i, Own::ITEMS) peaks[i] = terms.places[i] >= 0 ? __ldcg(high_word(i)) : ~0u;
    EACH(i, Own::ITEMS) {
      const unsigned flags = Own::infinities_of(terms.values[i][0]);
      if (flags && terms.places[i] >= 0) atomicOr(totals + terms.places[i], (u64)flags);
      const u64 term = Own::template merged<Sum>(terms.places[i], own.fixed(terms.values[i][0], peaks[i]));
      if (term != 0) atomicAdd(totals + terms.places[i], term);
    }
  } else {
    EACH(i, Own::ITEMS) {
      const unsigned peak = Own::template merged<Max>(terms.places[i], Own::peak_of(terms.values[i][0]));
      if (peak != 0) atomicMax(high_word(i), peak);
    }
  }
}

template <class Kernel>
TW_INLINE void finish_totals(const Kernel& kernel, int block) {
  const NarrowScatter<Kernel> own(kernel);
  const auto first = (typename Kernel::Index)block * own.ROUND;
  const u64* const totals = (const u64*)kernel.scratch() + (i64)first * Kernel::COLS;
  own.finish(first, own.size.batch * own.size.m, [&](int place) { return own.value_of(totals[place]); });
}
