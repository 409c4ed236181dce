// Flash attention. A block keeps OWN rows of one head on chip, 64 for each warpgroup, and streams
// the other side past them in tiles of STREAMED rows. The gradients of the queries and those of
// the keys and values have a kernel each, which costs two products more than adding up across
// blocks would, and gives the same bits on every run.
template <class Kernel>
struct Attention {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int WIDTH = Kernel::WIDTH, OWN = Kernel::OWN, STREAMED = Kernel::STREAMED, STAGES = Kernel::STAGES;
  static constexpr int THREADS = 2 * OWN, GROUP = Kernel::HEADS / Kernel::KV_HEADS;
  static constexpr bool CAUSAL = Kernel::CAUSAL;
  using OwnTile = HeadTile<T, OWN, WIDTH>;
  using StreamedTile = HeadTile<T, STREAMED, WIDTH>;
  using Scores = float[STREAMED / 8][4];
  struct Pair { StreamedTile first, second; };

  struct Place { int batch, head, tile; };

  // Blocks take a few heads at a time, which then stay in L2, and those heads' tiles in order.
  static TW_INLINE Place place(const Kernel& kernel, int block, int heads, int tiles) {
    const TilePlace at = place_tile<Kernel::BAND>(block, kernel.batch() * heads, tiles, 1, kernel.is_reversed);
    return {at.m / heads, at.m % heads, at.n};
  }

  // The thread's row, or with `half` the one eight below it, and the first of its warpgroup.
  static TW_INLINE int own_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
  static TW_INLINE int group_row() { return __shfl_sync(~0u, threadIdx.x / 128 * 64, 0); }
  static TW_INLINE int own_col(int j, int r) { return 8 * j + threadIdx.x % 4 * 2 + r % 2; }

  // Which of the streamed keys from `key` on the queries at `top` and after see.
  struct Mask {
    Index top, key, keys;
    // Each lane knows it for one key in 32.
    bool kept[STREAMED / 32];

    TW_INLINE void hide(Scores& scores, float hidden) const {
      if constexpr (Kernel::MASKED) {
        EACH(w, STREAMED / 32) {
          const unsigned dropped = ~__ballot_sync(~0u, kept[w]);
          if (dropped) EACH(j, 4) EACH(r, 4) if (dropped >> own_col(j, r) & 1) scores[4 * w + j][r] = hidden;
        }
      } else if (key + STREAMED > keys || (CAUSAL && key + STREAMED - 1 > top + (int)threadIdx.x / 32 * 16)) {
        EACH(half, 2) {
          const int seen = (CAUSAL ? least<Index>(keys, top + own_row(half) + 1) : keys) - key - own_col(0, 0);
          EACH(j, STREAMED / 8) EACH(r, 2) if (8 * j + r >= seen) scores[j][2 * half + r] = hidden;
        }
      }
    }
  };

  // Streams the keys and values that the queries from `top` see past `visit(pair, mask)`. `ready`
  // runs once what the caller has begun to load is there.
  template <class Ready, class Visit>
  static TW_INLINE void stream_keys(const Kernel& kernel, Pair* pairs, Place at, Index top, Ready ready, Visit visit) {
    auto k = kernel.k(at.batch, at.head / GROUP), v = kernel.v(at.batch, at.head / GROUP);
    const Index start = kernel.start();
    if (CAUSAL) k.count = v.count = greatest<Index>(least<Index>(k.count, start + kernel.queries()), 0);
    // From here on, `top` is the first query's position among the keys.
    top += start;
    const int steps = count_of(CAUSAL ? greatest<Index>(least<Index>(k.count, top + OWN), 0) : k.count, STREAMED);
    const auto fetch = [&](int step) {
      if (step < steps) {
        pairs[step % STAGES].first.template fill<THREADS, Index>(k, step * STREAMED);
        pairs[step % STAGES].second.template fill<THREADS, Index>(v, step * STREAMED);
      }
      ptx::commit_copies();
    };
    ptx::commit_copies();
    EACH(step, STAGES - 1) fetch(step);
    await_tiles<STAGES - 1>();
    ready();
    const Index last_query = top + group_row() + 63;
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      await_tiles<STAGES - 2>();
      fetch(step + STAGES - 1);
      const Index key = step * STREAMED;
      Mask mask{top, key, k.count};
      EACH(w, STREAMED / 32) {
        const Index own = key + 32 * w + threadIdx.x % 32;
        mask.kept[w] = Kernel::MASKED && own < k.count && kernel.keeps(at.batch, own);
      }
      if (!CAUSAL || key <= last_query) visit(pairs[step % STAGES], mask);
    }
  }

  static TW_INLINE void forward(const Kernel& kernel, int block) {
    struct Shared { OwnTile q; Pair pairs[STAGES]; };
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const int tiles = count_of(kernel.queries(), OWN);
    const Place at = place(kernel, block, Kernel::HEADS, tiles);
    // The last queries see the most keys, so they go first.
    const Index top = (tiles - 1 - at.tile) * OWN;
    const float scale = Kernel::SCALE * LOG2_E;
    shared.q.template fill<THREADS>(kernel.q(at.batch, at.head), top);

    typename OwnTile::Left q;
    float out[WIDTH / 8][4] = {}, peaks[2] = {-0x1p100f, -0x1p100f}, totals[2] = {};
    stream_keys(kernel, shared.pairs, at, top, [&] { q.take(shared.q); }, [&](Pair& pair, const Mask& mask) {
      Scores scores;
      pair.first.score(scores, q);
      await<0>(scores);
      mask.hide(scores, -TW_INFINITY);
      EACH(half, 2) {
        float peak = peaks[half];
        EACH(j, STREAMED / 8) peak = Max::of(peak, Max::of(scores[j][2 * half], scores[j][2 * half + 1]));
        peak = over_row<Max>(peak);
        const float decay = ptx::exp2_approx((peaks[half] - peak) * scale), shift = -peak * scale;
        float total = totals[half] * decay;
        EACH(j, STREAMED / 8) EACH(r, 2) total += scores[j][2 * half + r] = ptx::exp2_approx(fmaf(scores[j][2 * half + r], scale, shift));
        EACH(j, WIDTH / 8) EACH(r, 2) out[j][2 * half + r] *= decay;
        peaks[half] = peak, totals[half] = total;
      }
      unsigned weights[STREAMED / 16][4];
      as_left<T>(weights, scores);
      pair.second.blend(out, weights);
      await<0>(out);
    });

    float* lse = kernel.lse(at.batch, at.head);
    EACH(half, 2) {
      const float total = over_row<Sum>(totals[half]);
      const Index query = top + own_row(half);
      if (threadIdx.x % 4 == 0 && query < kernel.queries()) lse[query] = total == 0 ? 0 : peaks[half] * Kernel::SCALE + logf(total);
      totals[half] = total == 0 ? 0 : 1 / total;
    }
    shared.q.deliver(out, totals[0], totals[1], kernel.out(at.batch, at.head), top);
  }

  // Also leaves each query's result times its gradient in the scratch space, for `key_gradients`.
  static TW_INLINE void query_gradients(const Kernel& kernel, int block) {
    struct Shared { OwnTile q, d_out, out; Pair pairs[STAGES]; };
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const int tiles = count_of(kernel.queries(), OWN);
    const Place at = place(kernel, block, Kernel::HEADS, tiles);
    const Index top = (tiles - 1 - at.tile) * OWN;
    shared.q.template fill<THREADS>(kernel.q(at.batch, at.head), top);
    shared.d_out.template fill<THREADS>(kernel.d_out(at.batch, at.head), top);
    shared.out.template fill<THREADS>(kernel.out(at.batch, at.head), top);

    typename OwnTile::Left q, d_out;
    float dq[WIDTH / 8][4] = {}, shifts[2], expected[2] = {};
    EACH(half, 2) shifts[half] = load(kernel.lse(at.batch, at.head) + top + own_row(half), top + own_row(half) < kernel.queries());
    const auto ready = [&] {
      unsigned out[WIDTH / 16][4], gradient[WIDTH / 16][4];
      q.take(shared.q), d_out.take(shared.d_out), shared.out.fragments(out), shared.d_out.fragments(gradient);
      EACH(k, WIDTH / 16) EACH(r, 4) {
        const Pack<T, 2> a{{out[k][r]}}, b{{gradient[k][r]}};
        EACH(l, 2) expected[r % 2] = fmaf(a[l], b[l], expected[r % 2]);
      }
      EACH(half, 2) {
        expected[half] = over_row<Sum>(expected[half]), shifts[half] *= -LOG2_E;
        const Index query = top + own_row(half);
        if (threadIdx.x % 4 == 0 && query < kernel.queries()) kernel.scratch(at.batch, at.head)[query] = expected[half];
      }
    };
    stream_keys(kernel, shared.pairs, at, top, ready, [&](Pair& pair, const Mask& mask) {
      Scores weights, d_weights;
      pair.first.score(weights, q);
      pair.second.score(d_weights, d_out);
      await<1>(weights);
      EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] = ptx::exp2_approx(fmaf(weights[j][r], Kernel::SCALE * LOG2_E, shifts[r / 2]));
      await<0>(d_weights);
      mask.hide(weights, 0);
      EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] *= d_weights[j][r] - expected[r / 2];
      unsigned d_scores[STREAMED / 16][4];
      as_left<T>(d_scores, weights);
      pair.first.blend(dq, d_scores);
      await<0>(dq);
    });
    shared.q.deliver(dq, Kernel::SCALE, Kernel::SCALE, kernel.dq(at.batch, at.head), top);
  }

  // Works on transposed scores, which then feed both gradients from registers.
  static TW_INLINE void key_gradients(const Kernel& kernel, int block) {
    struct Shared {
      OwnTile k, v;
      Pair pairs[STAGES];
      // Each streamed query's log-sum-exp in base two, negated, and its expected gradient.
      float notes[STAGES][2][STREAMED];
    };
    static_assert(2 * STREAMED <= THREADS, "each note has a thread");
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const Place at = place(kernel, block, Kernel::GRADIENT_HEADS, count_of(kernel.keys(), OWN));
    // A block adds up the gradients from SUMMED query heads.
    constexpr int SUMMED = Kernel::HEADS / Kernel::GRADIENT_HEADS;
    const Index top = at.tile * OWN, queries = kernel.queries();
    shared.k.template fill<THREADS>(kernel.k(at.batch, at.head * SUMMED / GROUP), top);
    shared.v.template fill<THREADS>(kernel.v(at.batch, at.head * SUMMED / GROUP), top);
    ptx::commit_copies();

    const int skipped = CAUSAL ? top / STREAMED : 0, per_head = greatest<int>(count_of(queries, STREAMED) - skipped, 0);
    const int steps = SUMMED * per_head, kind = threadIdx.x / STREAMED;
    const auto first_query = [&](int step) -> Index { return (skipped + (SUMMED > 1 ? remainder_of(step, per_head) : step)) * STREAMED; };
    const auto fetch = [&](int step) {
      float note = 0;
      if (step < steps) {
        const int head = at.head * SUMMED + (SUMMED > 1 ? quotient(step, per_head) : 0);
        const Index query = first_query(step), own = query + threadIdx.x % STREAMED;
        shared.pairs[step % STAGES].first.template fill<THREADS>(kernel.q(at.batch, head), query);
        shared.pairs[step % STAGES].second.template fill<THREADS>(kernel.d_out(at.batch, head), query);
        note = load((kind ? kernel.scratch(at.batch, head) : kernel.lse(at.batch, head)) + own, kind < 2 && own < queries);
      }
      ptx::commit_copies();
      return note;
    };
    const auto keep = [&](int step, float note) {
      if (kind < 2) shared.notes[step % STAGES][kind][threadIdx.x % STREAMED] = kind ? note : note * -LOG2_E;
    };
    float first_notes[STAGES - 1];
    EACH(step, STAGES - 1) first_notes[step] = fetch(step);
    EACH(step, STAGES - 1) keep(step, first_notes[step]);
    await_tiles<STAGES - 1>();

    typename OwnTile::Left k, v;
    float dk[WIDTH / 8][4] = {}, dv[WIDTH / 8][4] = {};
    if constexpr (Kernel::HOLDS_OPERANDS) k.take(shared.k), v.take(shared.v);
    const Index first_key = top + group_row();
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      await_tiles<STAGES - 2>();
      const float note = fetch(step + STAGES - 1);
      const Index query = first_query(step);
      if (!CAUSAL || query + STREAMED > first_key) {
        Pair& pair = shared.pairs[step % STAGES];
        const auto notes = [&](int which, int j) { return *(const float2*)&shared.notes[step % STAGES][which][own_col(j, 0)]; };
        Scores weights, d_weights;
        if constexpr (!Kernel::HOLDS_OPERANDS) k.take(shared.k), v.take(shared.v);
        pair.first.score(weights, k);
        pair.second.score(d_weights, v);
        await<1>(weights);
        EACH(j, STREAMED / 8) {
          const float2 shift = notes(0, j);
          EACH(r, 4) weights[j][r] = ptx::exp2_approx(fmaf(weights[j][r], Kernel::SCALE * LOG2_E, r % 2 ? shift.y : shift.x));
        }
        await<0>(d_weights);
        // Queries past the end are zeros with no gradient, so they need no mask.
        if (CAUSAL && query < top + threadIdx.x / 32 * 16 + 15) {
          EACH(half, 2) {
            const int blind = top + own_row(half) - query - own_col(0, 0);
            EACH(j, STREAMED / 8) EACH(r, 2) if (8 * j + r < blind) weights[j][2 * half + r] = 0;
          }
        }
        unsigned narrow_weights[STREAMED / 16][4], d_scores[STREAMED / 16][4];
        as_left<T>(narrow_weights, weights);
        pair.second.blend(dv, narrow_weights);
        EACH(j, STREAMED / 8) {
          const float2 expected = notes(1, j);
          EACH(r, 4) weights[j][r] *= d_weights[j][r] - (r % 2 ? expected.y : expected.x);
        }
        as_left<T>(d_scores, weights);
        pair.first.blend(dk, d_scores);
        await<0>(dv), await<0>(dk);
      }
      keep(step + STAGES - 1, note);
    }
    EACH(half, 2) if (Kernel::MASKED && top + own_row(half) < kernel.keys() && !kernel.keeps(at.batch, top + own_row(half))) {
      EACH(j, WIDTH / 8) EACH(r, 2) dk[j][2 * half + r] = dv[j][2 * half + r] = 0;
    }
    shared.k.deliver(dk, Kernel::SCALE, Kernel::SCALE, kernel.dk(at.batch, at.head), top);
    shared.v.deliver(dv, 1, 1, kernel.dv(at.batch, at.head), top);
  }
};
