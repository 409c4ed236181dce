// Attention for a few queries, as in decoding, where latency is all. A query's keys are dealt out
// to SPLITS blocks, a cluster, and within each to teams or to warps.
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

// A block's work.
template <class Kernel>
struct AttentionStep {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int WIDTH = Kernel::WIDTH, SPLITS = Kernel::SPLITS, THREADS = Kernel::THREADS, WARPS = THREADS / 32;
  static constexpr int LANES = 16 / sizeof(T), TEAM = Kernel::TEAM, TEAMS = THREADS / TEAM, ITEMS = Kernel::ITEMS;
  static constexpr int SHARERS = Kernel::SHARERS, HEADS = Kernel::HEADS / SHARERS;
  // Each warp's weighted sums, then its peak and its total. All of them go to the first block.
  using Results = float[SHARERS][SPLITS * WARPS][WIDTH + 4];

  const Kernel& kernel;
  const int split, head;
  const Index query, batch;
  const Attended<Kernel> k, v;
  const int col = threadIdx.x % TEAM * LANES;

  TW_INLINE AttentionStep(const Kernel& kernel, int block)
      : kernel(kernel), split(block % SPLITS), head(block / SPLITS % HEADS * SHARERS),
        query(remainder_of<Index>(block / SPLITS / HEADS, kernel.queries())), batch(quotient<Index>(block / SPLITS / HEADS, kernel.queries())),
        k(Attended<Kernel>::of(kernel, batch, head, false)), v(Attended<Kernel>::of(kernel, batch, head, true)) {}

  static TW_INLINE Results& results() { return *(Results*)ptx::dynamic_shared(); }
  TW_INLINE Modifiers<Kernel> modifiers(int h) const { return {kernel, k.modifiers.head + h}; }
  TW_INLINE Index key_of(Index base, int i) const { return base + (i * SPLITS + split) * TEAMS + threadIdx.x / TEAM; }

  TW_INLINE float* own_results(int h) const {
    float* mine = results()[h][split * WARPS + threadIdx.x / 32];
#ifdef TW_HOPPER
    if constexpr (SPLITS > 1) mine = ptx::in_block(mine, 0);
#endif
    return mine;
  }

  // Which keys are seen is not known yet, but the first ones usually are. A table of pages may not be ready.
  TW_INLINE void prefetch() const {
    EACH(i, ITEMS) if (!Kernel::HAS_PAGE && key_of(0, i) < k.count && col < WIDTH) {
      ptx::prefetch_to_l2(k.row(key_of(0, i)) + col), ptx::prefetch_to_l2(v.row(key_of(0, i)) + col);
    }
  }

  // A team holds one key's width between its threads.
  TW_INLINE void attend_in_teams() const {
    Pack<T, LANES> own[SHARERS];
    Partial<LANES, Kernel::HAS_SCORE> sums[SHARERS];
    EACH(h, SHARERS) {
      if (col < WIDTH) own[h].read(kernel.q(batch, head + h).row(query) + col);
      sums[h] = {Modifiers<Kernel>::LOWEST, 0, {}};
    }
    const Index start = kernel.start(batch);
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
      float* const mine = own_results(h);
      if (threadIdx.x % 32 < TEAM && col < WIDTH) packed<float>(sums[h].values).write(mine + col);
      if (threadIdx.x % 32 == 0) *(float2*)(mine + WIDTH) = make_float2(sums[h].peak, sums[h].total);
    }
  }

  // A warp loads sixteen keys straight into fragments. Of its scores a lane has one head's for four keys, which
  // are what the product with the values wants of it if those are the left operand.
  TW_INLINE void attend_on_tensor_cores() const {
    using Softmax = Partial<1, Kernel::HAS_SCORE>;
    const int member = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, h = least(member, SHARERS - 1);
    Pack<T, 8> own[WIDTH / 32];
    EACH(c, WIDTH / 32) own[c].read(kernel.q(batch, head + h).row(query) + 32 * c + 8 * quarter);
    const Index seen = Kernel::CAUSAL ? least<Index>(k.count, kernel.start(batch) + query + 1) : k.count;
    float peak = Modifiers<Kernel>::LOWEST, total = 0, sums[WIDTH / 64][4][4] = {};
    for (Index base = 16 * (threadIdx.x / 32 * SPLITS + split); base < seen; base += 16 * WARPS * SPLITS) {
      const auto key_at = [&](int i) { return base + i / 2 * 8 + 2 * quarter + i % 2; };
      bool sees[4];
      unsigned seers[4];
      EACH(i, 4) {
        sees[i] = key_at(i) < seen && (!Kernel::HAS_MASK || modifiers(h).mask(query, key_at(i)) != 0);
        seers[i] = Kernel::HAS_MASK ? __ballot_sync(~0u, sees[i]) : 0;
      }
      if (Kernel::HAS_MASK && (seers[0] | seers[1] | seers[2] | seers[3]) == 0) continue;
      Pack<T, 8> keys[2][WIDTH / 32], values[4][WIDTH / 64];
      EACH(r, 2) {
        const unsigned own_seers = member % 2 ? seers[2 * r + 1] : seers[2 * r];
        if (Kernel::HAS_MASK ? own_seers & 0x11111111u << member / 2 : base + 8 * r + member < seen) {
          const T* const row = k.row(base + 8 * r + member);
          EACH(c, WIDTH / 32) keys[r][c].read(row + 32 * c + 8 * quarter);
        }
      }
      EACH(i, 4) if (Kernel::HAS_MASK ? seers[i] & 0x11111111u << quarter : sees[i]) {
        const T* const row = v.row(key_at(i));
        EACH(c, WIDTH / 64) values[i][c].read(row + 64 * c + 8 * member);
      }

      float products[2][4] = {}, scores[4], higher = peak;
      EACH(r, 2) EACH(c, WIDTH / 32) EACH(half, 2) {
        const unsigned left[4] = {own[c].words[2 * half], 0, own[c].words[2 * half + 1], 0};
        mma<T>(products[r], left, keys[r][c].words[2 * half], keys[r][c].words[2 * half + 1]);
      }
      EACH(i, 4) if (scores[i] = products[i / 2][i % 2]; sees[i]) {
        scores[i] = Kernel::HAS_SCORE ? modifiers(h).score(query, key_at(i), scores[i]) : scores[i] * (Kernel::SCALE * LOG2_E);
        higher = Max::of(higher, scores[i]);
      }
      EACH(step, 2) higher = Max::of(higher, __shfl_xor_sync(~0u, higher, 1 << step));
      const float decay = Softmax::weight(peak - higher);
      peak = higher, total *= decay;
      EACH(i, 4) total += scores[i] = sees[i] ? Softmax::weight(scores[i] - peak) : 0;
      // A lane's sums are of two other heads.
      const float decays[2] = {__shfl_sync(~0u, decay, 8 * quarter), __shfl_sync(~0u, decay, 8 * quarter + 4)};
      const unsigned weights[2] = {pair_of<T>(scores[0], scores[1]), pair_of<T>(scores[2], scores[3])};
      EACH(c, WIDTH / 64) EACH(w, 4) {
        unsigned left[4];
        EACH(r, 4) {
          sums[c][w][r] *= decays[r % 2];
          left[r] = __byte_perm(values[r / 2 * 2][c].words[w], values[r / 2 * 2 + 1][c].words[w], r % 2 ? 0x7632 : 0x5410);
        }
        mma<T>(sums[c][w], left, weights[0], weights[1]);
      }
    }
    EACH(step, 2) total += __shfl_xor_sync(~0u, total, 1 << step);
    if (member < SHARERS && quarter == 0) *(float2*)(own_results(member) + WIDTH) = make_float2(peak, total);
    EACH(r, 2) if (2 * quarter + r < SHARERS) {
      float* const mine = own_results(2 * quarter + r) + 8 * member;
      EACH(c, WIDTH / 64) EACH(w, 4) *(float2*)(mine + 64 * c + 2 * w) = make_float2(sums[c][w][r], sums[c][w][r + 2]);
    }
  }

  // Four neighbouring threads share a column.
  TW_INLINE void finish() const {
    constexpr int SHARE = SPLITS * WARPS / 4;
    EACH(h, SHARERS) for (int first = 0; first < WIDTH; first += THREADS / 4) {
      const int column = first + threadIdx.x / 4;
      const auto part = [&](int j) { return results()[h][j * 4 + threadIdx.x % 4]; };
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
};

template <class Kernel, class Begin>
TW_INLINE void attention_step(const Kernel& kernel, int block, Begin begin) {
  const AttentionStep<Kernel> step(kernel, block);
  step.prefetch();
#ifdef TW_HOPPER
  if constexpr (Kernel::SPLITS > 1) ptx::sync_cluster();
#endif
  begin();
  if constexpr (Kernel::ON_TENSOR_CORES) step.attend_on_tensor_cores();
  else step.attend_in_teams();
#ifdef TW_HOPPER
  if constexpr (Kernel::SPLITS > 1) ptx::sync_cluster();
#endif
  if constexpr (Kernel::SPLITS == 1) __syncthreads();
  if (step.split == 0) step.finish();
}
