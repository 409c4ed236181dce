// Attention for a few queries, as in decoding, where latency is all. A query's keys are dealt out
// to SPLITS blocks, a cluster, and within each to teams that hold one key's width between them.
// Only the keys that the query sees are read. A block reads them once for SHARERS heads of a group.

// A softmax-weighted sum over some keys: `values / total`, with weights relative to `peak`.
// Scores are in base two, unless they are the model's own, which may be too large to convert.
template <int LANES, bool IS_NATURAL>
struct Partial {
  float peak, total, values[LANES];

  static TW_INLINE float weight(float difference) { return IS_NATURAL ? exponential(difference) : ptx::exp2_approx(difference); }

  TW_INLINE void rescale(float higher) {
    const float decay = weight(peak - higher);
    peak = higher, total *= decay;
    EACH(l, LANES) values[l] *= decay;
  }

  // Joins the partials of the lanes that differ in the bits from FIRST up to END.
  template <int FIRST, int END>
  TW_INLINE void join_lanes() {
    float highest = peak;
    _Pragma("unroll") for (int step = FIRST; step < END; step *= 2) highest = Max::of(highest, __shfl_xor_sync(~0u, highest, step));
    rescale(highest);
    _Pragma("unroll") for (int step = FIRST; step < END; step *= 2) {
      total += __shfl_xor_sync(~0u, total, step);
      EACH(l, LANES) values[l] += __shfl_xor_sync(~0u, values[l], step);
    }
  }
};

template <class Kernel, class Begin>
TW_INLINE void attention_step(const Kernel& kernel, int block, Begin begin) {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  constexpr int WIDTH = Kernel::WIDTH, SPLITS = Kernel::SPLITS, THREADS = Kernel::THREADS, WARPS = THREADS / 32;
  constexpr int LANES = 16 / sizeof(T), TEAM = Kernel::TEAM, TEAMS = THREADS / TEAM, ITEMS = Kernel::ITEMS;
  constexpr int SHARERS = Kernel::SHARERS, HEADS = Kernel::HEADS / SHARERS;
  // Each warp's weighted sums, then its peak and its total. All of them go to the first block.
  using Results = float[SHARERS][SPLITS * WARPS][WIDTH + 4];
  Results& results = *(Results*)ptx::dynamic_shared();

  const int split = block % SPLITS, problem = block / SPLITS, head = problem % HEADS * SHARERS;
  const Index query = remainder_of<Index>(problem / HEADS, kernel.queries());
  const Index batch = quotient<Index>(problem / HEADS, kernel.queries());
  const int col = threadIdx.x % TEAM * LANES, team = threadIdx.x / TEAM;
  const auto k = Attended<Kernel>::of(kernel, batch, head, false), v = Attended<Kernel>::of(kernel, batch, head, true);
  const auto key_of = [&](Index base, int i) { return base + (i * SPLITS + split) * TEAMS + team; };
  // Which keys are seen is not known yet, but the first ones usually are. A table of pages may not be ready.
  EACH(i, ITEMS) if (!Kernel::HAS_PAGE && key_of(0, i) < k.count && col < WIDTH) {
    ptx::prefetch_to_l2(k.row(key_of(0, i)) + col), ptx::prefetch_to_l2(v.row(key_of(0, i)) + col);
  }
#ifdef TW_HOPPER
  if constexpr (SPLITS > 1) ptx::sync_cluster();
#endif
  begin();

  Pack<T, LANES> own[SHARERS];
  Partial<LANES, Kernel::HAS_SCORE> sums[SHARERS];
  EACH(h, SHARERS) {
    if (col < WIDTH) own[h].read(kernel.q(batch, head + h).row(query) + col);
    sums[h] = {Modifiers<Kernel>::LOWEST, 0, {}};
  }
  const Index start = kernel.start(batch);
  const auto modifiers = [&](int h) { return Modifiers<Kernel>{kernel, k.modifiers.head + h}; };
  Index base = 0, seen = k.count;
  do {
    // The first round is loaded alongside the start, whatever that turns out to be.
    Pack<T, LANES> keys[ITEMS], values[ITEMS];
    // A bit for each head.
    unsigned kept[ITEMS] = {};
    EACH(i, ITEMS) EACH(h, SHARERS) kept[i] |= (!Kernel::HAS_MASK || key_of(base, i) < seen && modifiers(h).mask(query, key_of(base, i)) != 0) << h;
    EACH(i, ITEMS) if (kept[i] && key_of(base, i) < seen && col < WIDTH) {
      keys[i].read(k.row(key_of(base, i)) + col), values[i].read(v.row(key_of(base, i)) + col);
    }
    if (Kernel::CAUSAL) seen = least<Index>(k.count, start + query + 1);
    // Registers hold too few loads to keep memory busy.
    if constexpr (Kernel::PREFETCHES) {
      EACH(i, ITEMS) {
        const Index key = key_of(base + ITEMS * SPLITS * TEAMS, i);
        if (key < seen && col < WIDTH && col % (4 * LANES) == 0) ptx::prefetch_to_l2(k.row(key) + col), ptx::prefetch_to_l2(v.row(key) + col);
      }
    }
    EACH(h, SHARERS) {
      const auto sees = [&](int i) { return kept[i] >> h & 1 && key_of(base, i) < seen; };
      auto& sum = sums[h];
      float scores[ITEMS] = {}, peak = sum.peak;
      EACH(i, ITEMS) EACH(l, LANES) scores[i] = fmaf(own[h][l], keys[i][l], scores[i]);
      _Pragma("unroll") for (int step = 1; step < TEAM; step *= 2) EACH(i, ITEMS) scores[i] += __shfl_xor_sync(~0u, scores[i], step);
      EACH(i, ITEMS) if (sees(i)) {
        scores[i] = Kernel::HAS_SCORE ? modifiers(h).score(query, key_of(base, i), scores[i]) : scores[i] * (Kernel::SCALE * LOG2_E);
        peak = Max::of(peak, scores[i]);
      }
      sum.rescale(peak);
      EACH(i, ITEMS) if (sees(i)) {
        const float weight = sum.weight(scores[i] - peak);
        sum.total += weight;
        EACH(l, LANES) sum.values[l] = fmaf(weight, values[i][l], sum.values[l]);
      }
    }
    base += ITEMS * SPLITS * TEAMS;
  } while (base < seen);

  EACH(h, SHARERS) {
    sums[h].template join_lanes<TEAM, 32>();
    float* mine = results[h][split * WARPS + threadIdx.x / 32];
#ifdef TW_HOPPER
    if constexpr (SPLITS > 1) mine = ptx::in_block(mine, 0);
#endif
    if (threadIdx.x % 32 < TEAM && col < WIDTH) packed<float>(sums[h].values).write(mine + col);
    if (threadIdx.x % 32 == 0) *(float2*)(mine + WIDTH) = make_float2(sums[h].peak, sums[h].total);
  }
#ifdef TW_HOPPER
  if constexpr (SPLITS > 1) ptx::sync_cluster();
#endif
  if constexpr (SPLITS == 1) __syncthreads();
  if (split > 0) return;

  // Four neighbouring threads share a column.
  constexpr int SHARE = SPLITS * WARPS / 4;
  EACH(h, SHARERS) for (int first = 0; first < WIDTH; first += THREADS / 4) {
    const int column = first + threadIdx.x / 4;
    const auto part = [&](int j) { return results[h][j * 4 + threadIdx.x % 4]; };
    Partial<1, Kernel::HAS_SCORE> all{Modifiers<Kernel>::LOWEST, 0, {}};
    EACH(j, SHARE) all.peak = Max::of(all.peak, part(j)[WIDTH]);
    EACH(j, SHARE) {
      const float weight = all.weight(part(j)[WIDTH] - all.peak);
      all.total = fmaf(weight, part(j)[WIDTH + 1], all.total);
      all.values[0] = fmaf(weight, part(j)[least(column, WIDTH - 1)], all.values[0]);
    }
    all.template join_lanes<1, 4>();
    if (!Kernel::HAS_SCORE) all.peak *= 1 / LOG2_E;
    const float share = modifiers(h).finish(query, all.peak, all.total);
    if (threadIdx.x % 4 == 0 && column < WIDTH) store(kernel.out(batch, head + h).row(query) + column, all.values[0] * share);
    if (first + threadIdx.x == 0) modifiers(h).write_lse(query, all.peak, all.total);
  }
}
