// Attention for a few queries, as in decoding, where latency is all. A query's keys are dealt out
// to SPLITS blocks, a cluster, and within each to teams that hold one key's width between them.
// Only the keys that the query sees are read.

// A softmax-weighted sum over some keys: `values / total`, with weights relative to `peak`.
template <int LANES>
struct Partial {
  float peak, total, values[LANES];

  TW_INLINE void rescale(float higher) {
    const float decay = ptx::exp2_approx(peak - higher);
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
  // Each warp's weighted sums, then its peak and its total. All of them go to the first block.
  using Results = float[SPLITS * WARPS][WIDTH + 4];
  Results& results = *(Results*)ptx::dynamic_shared();

  const int split = block % SPLITS, problem = block / SPLITS, head = problem % Kernel::HEADS;
  const Index query = remainder_of<Index>(problem / Kernel::HEADS, kernel.queries());
  const Index batch = quotient<Index>(problem / Kernel::HEADS, kernel.queries());
  const int col = threadIdx.x % TEAM * LANES, team = threadIdx.x / TEAM;
  const auto k = kernel.k(batch, head / (Kernel::HEADS / Kernel::KV_HEADS));
  const auto v = kernel.v(batch, head / (Kernel::HEADS / Kernel::KV_HEADS));
  const auto key_of = [&](Index base, int i) { return base + (i * SPLITS + split) * TEAMS + team; };
  // Which keys are seen is not known yet, but the first ones usually are.
  EACH(i, ITEMS) if (key_of(0, i) < k.count && col < WIDTH) {
    ptx::prefetch_to_l2(k.first + key_of(0, i) * k.pitch + col), ptx::prefetch_to_l2(v.first + key_of(0, i) * v.pitch + col);
  }
#ifdef TW_HOPPER
  if constexpr (SPLITS > 1) ptx::sync_cluster();
#endif
  begin();

  const auto q = kernel.q(batch, head);
  Pack<T, LANES> own;
  if (col < WIDTH) own.read(q.first + query * q.pitch + col);
  const Index start = kernel.start();
  Partial<LANES> sum{-0x1p100f, 0, {}};
  Index base = 0, seen = k.count;
  do {
    // The first round is loaded alongside the start, whatever that turns out to be.
    Pack<T, LANES> keys[ITEMS], values[ITEMS];
    EACH(i, ITEMS) if (key_of(base, i) < seen && col < WIDTH) {
      keys[i].read(k.first + key_of(base, i) * k.pitch + col), values[i].read(v.first + key_of(base, i) * v.pitch + col);
    }
    if (Kernel::CAUSAL) seen = least<Index>(k.count, start + query + 1);
    float scores[ITEMS] = {}, peak = sum.peak;
    EACH(i, ITEMS) EACH(l, LANES) scores[i] = fmaf(own[l], keys[i][l], scores[i]);
    _Pragma("unroll") for (int step = 1; step < TEAM; step *= 2) EACH(i, ITEMS) scores[i] += __shfl_xor_sync(~0u, scores[i], step);
    EACH(i, ITEMS) if (key_of(base, i) < seen) peak = Max::of(peak, scores[i] *= Kernel::SCALE * LOG2_E);
    sum.rescale(peak);
    EACH(i, ITEMS) if (key_of(base, i) < seen) {
      const float weight = ptx::exp2_approx(scores[i] - peak);
      sum.total += weight;
      EACH(l, LANES) sum.values[l] = fmaf(weight, values[i][l], sum.values[l]);
    }
    base += ITEMS * SPLITS * TEAMS;
  } while (base < seen);
  sum.template join_lanes<TEAM, 32>();

  float* mine = results[split * WARPS + threadIdx.x / 32];
#ifdef TW_HOPPER
  if constexpr (SPLITS > 1) mine = ptx::in_block(mine, 0);
#endif
  if (threadIdx.x % 32 < TEAM && col < WIDTH) packed<float>(sum.values).write(mine + col);
  if (threadIdx.x % 32 == 0) *(float2*)(mine + WIDTH) = make_float2(sum.peak, sum.total);
#ifdef TW_HOPPER
  if constexpr (SPLITS > 1) ptx::sync_cluster();
#endif
  if constexpr (SPLITS == 1) __syncthreads();
  if (split > 0) return;

  // Four neighbouring threads share a column.
  constexpr int SHARE = SPLITS * WARPS / 4;
  const auto out = kernel.out(batch, head);
  for (int first = 0; first < WIDTH; first += THREADS / 4) {
    const int column = first + threadIdx.x / 4;
    const auto part = [&](int j) { return results[j * 4 + threadIdx.x % 4]; };
    Partial<1> all{-0x1p100f, 0, {}};
    EACH(j, SHARE) all.peak = Max::of(all.peak, part(j)[WIDTH]);
    EACH(j, SHARE) {
      const float weight = ptx::exp2_approx(part(j)[WIDTH] - all.peak);
      all.total = fmaf(weight, part(j)[WIDTH + 1], all.total);
      all.values[0] = fmaf(weight, part(j)[least(column, WIDTH - 1)], all.values[0]);
    }
    all.template join_lanes<1, 4>();
    if (threadIdx.x % 4 == 0 && column < WIDTH) store(out.first + query * out.pitch + column, all.total == 0 ? 0 : all.values[0] / all.total);
    if (first + threadIdx.x == 0) kernel.lse(batch, head)[query] = all.total == 0 ? 0 : all.peak / LOG2_E + logf(all.total);
  }
}
