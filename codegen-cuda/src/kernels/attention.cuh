// Flash attention. A block keeps OWN rows of one head on chip, 64 for each warpgroup, and streams
// the other side past them in tiles of STREAMED rows. The gradients of the queries and those of
// the keys and values have a kernel each, which costs two products more than adding up across
// blocks would, and gives the same bits on every run.
template <class Kernel>
struct Attention {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int OWN = Kernel::OWN, STREAMED = Kernel::STREAMED, STAGES = Kernel::STAGES;
  static constexpr int THREADS = 2 * OWN, GROUP = Kernel::HEADS / Kernel::KV_HEADS;
  static constexpr bool CAUSAL = Kernel::CAUSAL, HAS_SCORE = Kernel::HAS_SCORE;
  static constexpr float TO_BASE_TWO = Modifiers<Kernel>::UNIT * LOG2_E;
  template <int ROWS> using Keys = HeadTile<T, ROWS, Kernel::WIDTH, Kernel::EXACT>;
  template <int ROWS> using Values = HeadTile<T, ROWS, Kernel::VALUE_WIDTH, Kernel::EXACT>;
  template <class Tile> using Left = typename Tile::template Left<Kernel::HOLDS_OPERANDS>;
  using Scores = float[STREAMED / 8][4];
  using Weights = typename Keys<STREAMED>::Weights;
  struct Pair { Keys<STREAMED> first; Values<STREAMED> second; };

  using Stages = Ring<STAGES, Kernel::DRIFT>;
  static constexpr int AHEAD = Stages::AHEAD;

  struct Place { int batch, head, tile; };

  // Blocks take a few heads at a time, which then stay in L2, and those heads' tiles in order.
  static TW_INLINE Place place(const Kernel& kernel, int block, int heads, int tiles) {
    const TilePlace at = place_tile<Kernel::BAND>(block, kernel.batch() * heads, tiles, 1, kernel.is_reversed);
    return {at.m / heads, at.m % heads, at.n};
  }

  // A score's exponential. `shift` is in base two, and includes the peak unless the score is the model's.
  static TW_INLINE float weight(float score, float peak, float shift) {
    return ptx::exp2_approx(fmaf(HAS_SCORE ? score - peak : score, TO_BASE_TWO, shift));
  }

  // The streamed keys, and which of them the block's queries see.
  struct Sight {
    Patch<Kernel, false> patch;
    // The first query's position among the keys, and how many of those there are.
    Index top, keys;
    // Each lane knows it for one key in 32.
    bool kept[(STREAMED + 31) / 32];

    TW_INLINE void hide(Scores& scores, float hidden) const {
      const Index key = patch.streamed;
      patch.hide(scores, hidden);
      if constexpr (Kernel::PADDED) {
        EACH(w, (STREAMED + 31) / 32) {
          const unsigned dropped = ~__ballot_sync(~0u, kept[w]);
          if (dropped) EACH(j, least(4, STREAMED / 8)) EACH(r, 4) if (dropped >> own_col(j, r) & 1) scores[4 * w + j][r] = hidden;
        }
      } else if (key + STREAMED > keys || (CAUSAL && key + STREAMED - 1 > top + (int)threadIdx.x / 32 * 16)) {
        EACH(half, 2) {
          const int seen = (CAUSAL ? least<Index>(keys, top + own_row(half) + 1) : keys) - key - own_col(0, 0);
          EACH(j, STREAMED / 8) EACH(r, 2) if (8 * j + r >= seen) scores[j][2 * half + r] = hidden;
        }
      }
    }
  };

  struct Stream {
    Pair pairs[STAGES];
    Stages ring;
    typename Walk<Kernel, false>::List list;
  };

  // Streams the keys and values that the queries from `top` see past `visit(pair, sight)`. `ready`
  // runs once what the caller has begun to load is there.
  template <class Ready, class Visit>
  static TW_INLINE void stream_keys(const Kernel& kernel, Stream& stream, Place at, Index top, Ready ready, Visit visit) {
    auto k = Attended<Kernel>::of(kernel, at.batch, at.head, false), v = Attended<Kernel>::of(kernel, at.batch, at.head, true);
    const Index start = kernel.start(at.batch), position = top + start, head = at.batch * Kernel::HEADS + at.head;
    if (CAUSAL) k.count = v.count = greatest<Index>(least<Index>(k.count, start + kernel.queries()), 0);
    const Index end = CAUSAL ? greatest<Index>(least<Index>(k.count, position + OWN), 0) : k.count;
    const auto walk = Walk<Kernel, false>::of(kernel, stream.list, head, 1, top, 0, end);
    const auto fetch = [&](int step) {
      stream.ring.fill(step, step < walk.steps, [&] {
        const Index key = walk.row(step);
        stream.pairs[step % STAGES].first.template fill<THREADS>(k, key);
        stream.pairs[step % STAGES].second.template fill<THREADS>(v, key);
      });
    };
    ptx::commit_copies();
    stream.ring.open(THREADS);
    EACH(step, AHEAD) fetch(step);
    await_tiles<AHEAD>();
    ready();
    const Index last_query = position + group_row() + 63;
    const bool has_rows = OWN == 64 || top + group_row() < kernel.queries();
    _Pragma("unroll 1") for (int step = 0; step < walk.steps; step++) {
      stream.ring.await(step);
      fetch(step + AHEAD);
      const Index key = walk.row(step);
      if (has_rows && walk.kind(step) & walk.SEEN && (!CAUSAL || key <= last_query)) {
        Sight sight{{{kernel, head}, top, key}, position, k.count};
        EACH(w, (STREAMED + 31) / 32) {
          const Index own = key + 32 * w + threadIdx.x % 32;
          sight.kept[w] = Kernel::PADDED && own < k.count && kernel.keeps(at.batch, own);
        }
        if (walk.kind(step) & walk.PARTIAL) sight.patch.apply_mask();
        visit(stream.pairs[step % STAGES], sight);
      }
      stream.ring.release(step);
    }
  }

  static TW_INLINE void forward(const Kernel& kernel, int block) {
    struct Shared {
      union { Keys<OWN> q; Values<OWN> out; };
      Stream stream;
    };
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const int tiles = count_of(kernel.queries(), OWN);
    const Place at = place(kernel, block, Kernel::HEADS, tiles);
    // The last queries see the most keys, so they go first.
    const Index top = (tiles - 1 - at.tile) * OWN;
    shared.q.template fill<THREADS>(kernel.q(at.batch, at.head), top);

    Left<Keys<OWN>> q;
    typename Values<OWN>::Sums out = {};
    float peaks[2] = {Modifiers<Kernel>::LOWEST, Modifiers<Kernel>::LOWEST}, totals[2] = {};
    stream_keys(kernel, shared.stream, at, top, [&] { q.take(shared.q); }, [&](Pair& pair, const Sight& sight) {
      const auto& patch = sight.patch;
      Scores scores;
      pair.first.score(scores, q);
      await<0>(scores);
      patch.each([&](int j, int r, Index query, Index key) { scores[j][r] = patch.score(query, key, scores[j][r]); });
      sight.hide(scores, -TW_INFINITY);
      float highest[2];
      bool has_grown = !Kernel::LAZY;
      EACH(half, 2) {
        float peak = peaks[half];
        EACH(j, STREAMED / 8) peak = Max::of(peak, Max::of(scores[j][2 * half], scores[j][2 * half + 1]));
        highest[half] = over_row<Max>(peak);
        // A peak that is a little low does no harm, and spares rescaling.
        if (Kernel::LAZY && (highest[half] - peaks[half]) * TO_BASE_TWO <= 6) highest[half] = peaks[half];
        else has_grown = true;
      }
      if (!Kernel::LAZY || __any_sync(~0u, has_grown)) EACH(half, 2) {
        const float decay = ptx::exp2_approx((peaks[half] - highest[half]) * TO_BASE_TWO);
        EACH(j, Values<OWN>::GROUPS) EACH(r, 2) out[j][2 * half + r] *= decay;
        peaks[half] = highest[half], totals[half] *= decay;
      }
      EACH(half, 2) {
        const float shift = HAS_SCORE ? 0 : -peaks[half] * TO_BASE_TWO;
        EACH(j, STREAMED / 8) EACH(r, 2) totals[half] += scores[j][2 * half + r] = weight(scores[j][2 * half + r], peaks[half], shift);
      }
      if constexpr (Kernel::HAS_FACTOR) patch.each([&](int j, int r, Index query, Index key) { scores[j][r] *= patch.factor(query, key); });
      Weights weights;
      pair.second.as_left(weights, scores);
      pair.second.blend(out, weights);
      await<0>(out);
    });

    const Modifiers<Kernel> modifiers{kernel, at.batch * Kernel::HEADS + at.head};
    EACH(half, 2) {
      const Index query = top + own_row(half);
      float peak = peaks[half] * modifiers.UNIT, total = over_row<Sum>(totals[half]);
      totals[half] = modifiers.finish(query, peak, total);
      if (threadIdx.x % 4 == 0 && query < kernel.queries()) modifiers.write_lse(query, peak, total);
    }
    shared.out.deliver(out, totals[0], totals[1], kernel.out(at.batch, at.head), top);
  }

  // What turns a query's scores into probabilities.
  struct Scale {
    float peak, shift;

    static TW_INLINE Scale of(const Kernel& kernel, Index head, Index query) {
      const float* lse = kernel.lse(head) + query * (1 + HAS_SCORE);
      return {load(lse, HAS_SCORE && query < kernel.queries()), load(lse + HAS_SCORE, query < kernel.queries())};
    }
  };

  // Also leaves each query's result times its gradient in the scratch space, for `key_gradients`.
  static TW_INLINE void query_gradients(const Kernel& kernel, int block) {
    struct Shared { Keys<OWN> q; Values<OWN> d_out; Stream stream; };
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const int tiles = count_of(kernel.queries(), OWN);
    const Place at = place(kernel, block, Kernel::HEADS, tiles);
    const Index top = (tiles - 1 - at.tile) * OWN, head = at.batch * Kernel::HEADS + at.head;
    shared.q.template fill<THREADS>(kernel.q(at.batch, at.head), top);
    shared.d_out.template fill<THREADS>(kernel.d_out(at.batch, at.head), top);

    // The four threads of a row take turns at its units.
    constexpr int LANES = Values<OWN>::LANES, UNITS = Values<OWN>::UNITS, TURNS = (UNITS + 3) / 4;
    const auto unit = [](int turn) { return 4 * turn + (int)threadIdx.x % 4; };
    Pack<T, LANES> results[2][TURNS];
    Scale scales[2];
    EACH(half, 2) {
      const auto out = kernel.out(at.batch, at.head);
      const Index query = top + own_row(half);
      EACH(i, TURNS) if (query < out.count && unit(i) < UNITS) results[half][i].read(out.first + query * out.pitch + unit(i) * LANES);
      scales[half] = Scale::of(kernel, head, query);
    }
    Left<Keys<OWN>> q;
    Left<Values<OWN>> d_out;
    typename Keys<OWN>::Sums dq = {};
    float expected[2] = {};
    const auto ready = [&] {
      q.take(shared.q), d_out.take(shared.d_out);
      EACH(half, 2) {
        EACH(i, TURNS) if (unit(i) < UNITS) {
          Pack<T, LANES> gradient;
          gradient.read(shared.d_out.at(own_row(half), unit(i)));
          EACH(l, LANES) expected[half] = fmaf(results[half][i][l], gradient[l], expected[half]);
        }
        expected[half] = over_row<Sum>(expected[half]), scales[half].shift *= -LOG2_E;
        const Index query = top + own_row(half);
        if (threadIdx.x % 4 == 0 && query < kernel.queries()) kernel.scratch(head)[query] = expected[half];
      }
    };
    stream_keys(kernel, shared.stream, at, top, ready, [&](Pair& pair, const Sight& sight) {
      const auto& patch = sight.patch;
      Scores weights, d_weights, slopes;
      pair.first.score(weights, q);
      pair.second.score(d_weights, d_out);
      await<HAS_SCORE ? 0 : 1>(weights);
      patch.each([&](int j, int r, Index query, Index key) {
        slopes[j][r] = patch.slope(query, key, weights[j][r]);
        weights[j][r] = weight(patch.score(query, key, weights[j][r]), scales[r / 2].peak, scales[r / 2].shift);
        if constexpr (!Kernel::GIVES_SCORES) weights[j][r] *= slopes[j][r];
      });
      await<0>(d_weights);
      patch.each([&](int j, int r, Index query, Index key) { weights[j][r] *= d_weights[j][r] * patch.factor(query, key) - expected[r / 2]; });
      if constexpr (Kernel::GIVES_SCORES) {
        give_scores(kernel, patch, weights);
        EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] *= slopes[j][r];
      }
      sight.hide(weights, 0);
      Weights d_scores;
      pair.first.as_left(d_scores, weights);
      pair.first.blend(dq, d_scores);
      await<0>(dq);
    });
    shared.q.deliver(dq, Kernel::SCALE, Kernel::SCALE, kernel.dq(at.batch, at.head), top);
  }

  static TW_INLINE void give_scores(const Kernel& kernel, const Patch<Kernel, false>& patch, const Scores& d_scores) {
    const Index keys = kernel.keys();
    EACH(j, STREAMED / 8) EACH(half, 2) {
      const Index query = patch.top + own_row(half), key = patch.streamed + own_col(j, 0);
      T* const to = kernel.d_scores(patch.head) + query * keys + key;
      const float both[2] = {d_scores[j][2 * half], d_scores[j][2 * half + 1]};
      if (query >= kernel.queries() || key >= keys) continue;
      if (keys % 2 == 0) packed<T>(both).write(to);
      else EACH(r, 2) if (key + r < keys) store(to + r, both[r]);
    }
  }

  // Works on transposed scores, which then feed both gradients from registers. Wide heads have room
  // for only one of the two at a time.
  template <bool OF_KEYS, bool OF_VALUES>
  static TW_INLINE void key_gradients(const Kernel& kernel, int block) {
    // A streamed query's shift, its expected gradient, and its peak.
    enum { SHIFT, EXPECTED, PEAK, NOTES = 2 + HAS_SCORE };
    struct Shared {
      Keys<OWN> k;
      Values<OWN> v;
      Pair pairs[STAGES];
      float notes[STAGES][NOTES][STREAMED];
      Stages ring;
      typename Walk<Kernel, true>::List list;
    };
    static_assert(2 * STREAMED <= THREADS, "a query's notes have two threads");
    Shared& shared = *(Shared*)ptx::dynamic_shared();
    const Place at = place(kernel, block, Kernel::GRADIENT_HEADS, count_of(kernel.keys(), OWN));
    // A block adds up the gradients from SUMMED query heads.
    constexpr int SUMMED = Kernel::HEADS / Kernel::GRADIENT_HEADS;
    const Index top = at.tile * OWN, queries = kernel.queries(), first_head = at.batch * Kernel::HEADS + at.head * SUMMED;
    shared.k.template fill<THREADS>(kernel.k(at.batch, at.head * SUMMED / GROUP), top);
    shared.v.template fill<THREADS>(kernel.v(at.batch, at.head * SUMMED / GROUP), top);
    ptx::commit_copies();

    const auto walk = Walk<Kernel, true>::of(kernel, shared.list, first_head, SUMMED, top, CAUSAL ? top : 0, queries);
    const int steps = SUMMED * walk.steps, kind = threadIdx.x / STREAMED;
    const auto turn_of = [&](int step) { return SUMMED > 1 ? quotient(step, walk.steps) : 0; };
    const auto within = [&](int step) { return step - turn_of(step) * walk.steps; };
    const auto fetch = [&](int step) {
      Scale note{0, 0};
      shared.ring.fill(step, step < steps, [&] {
        const int head = at.head * SUMMED + turn_of(step);
        const Index query = walk.row(within(step)), own = query + threadIdx.x % STREAMED;
        shared.pairs[step % STAGES].first.template fill<THREADS>(kernel.q(at.batch, head), query);
        shared.pairs[step % STAGES].second.template fill<THREADS>(kernel.d_out(at.batch, head), query);
        const float* lse = kernel.lse(first_head + turn_of(step)) + own * (1 + HAS_SCORE);
        note.shift = load(kind ? kernel.scratch(first_head + turn_of(step)) + own : lse + HAS_SCORE, kind < 2 && own < queries);
        note.peak = load(lse, HAS_SCORE && kind == 0 && own < queries);
      });
      return note;
    };
    const auto keep = [&](int step, Scale note) {
      if (kind >= 2 || step >= steps) return;
      shared.notes[step % STAGES][kind][threadIdx.x % STREAMED] = kind ? note.shift : note.shift * -LOG2_E;
      if (HAS_SCORE && kind == 0) shared.notes[step % STAGES][NOTES - 1][threadIdx.x] = note.peak;
      shared.ring.add(step);
    };
    Scale first_notes[AHEAD];
    shared.ring.open(THREADS + 2 * STREAMED);
    EACH(step, AHEAD) first_notes[step] = fetch(step);
    EACH(step, AHEAD) keep(step, first_notes[step]);
    await_tiles<AHEAD>();

    Left<Keys<OWN>> k;
    Left<Values<OWN>> v;
    typename Keys<OWN>::Sums dk = {};
    typename Values<OWN>::Sums dv = {};
    k.take(shared.k), v.take(shared.v);
    const Index first_key = top + group_row();
    const bool has_rows = OWN == 64 || first_key < kernel.keys();
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      shared.ring.await(step);
      const Scale next = fetch(step + AHEAD);
      const Index first = walk.row(within(step));
      if (has_rows && walk.kind(within(step)) & walk.SEEN && (!CAUSAL || first + STREAMED > first_key)) {
        Pair& pair = shared.pairs[step % STAGES];
        const auto note = [&](int which, int j, int r) {
          const float2 both = *(const float2*)&shared.notes[step % STAGES][least<int>(which, NOTES - 1)][own_col(j, 0)];
          return r % 2 ? both.y : both.x;
        };
        Patch<Kernel, true> patch{{kernel, first_head + turn_of(step)}, top, first};
        if (walk.kind(within(step)) & walk.PARTIAL) patch.apply_mask();
        // Queries past the end are zeros with no gradient, so they need no mask unless the model scores them.
        if (HAS_SCORE && Kernel::RAGGED_QUERIES && first + STREAMED > queries) {
          EACH(j, STREAMED / 8) EACH(r, 4) patch.hidden |= (unsigned)(first + own_col(j, r) >= queries) << 4 * j + r;
        }
        const auto hide = [&](Scores& scores) {
          patch.hide(scores, 0);
          if (CAUSAL && first < top + threadIdx.x / 32 * 16 + 15) {
            EACH(half, 2) {
              const int blind = top + own_row(half) - first - own_col(0, 0);
              EACH(j, STREAMED / 8) EACH(r, 2) if (8 * j + r < blind) scores[j][2 * half + r] = 0;
            }
          }
        };
        // These change the scores' gradient by more than the weight does, so it is made alongside that.
        constexpr bool IS_EARLY = OF_KEYS && (Kernel::HAS_SLOPE || Kernel::HAS_FACTOR);
        Scores weights, d_weights;
        pair.first.score(weights, k);
        if constexpr (OF_KEYS) pair.second.score(d_weights, v);
        await<OF_KEYS && !HAS_SCORE && !IS_EARLY>(weights);
        if constexpr (IS_EARLY) await<0>(d_weights);
        patch.each([&](int j, int r, Index query, Index key) {
          const float product = weights[j][r], factor = patch.factor(query, key);
          const float own = weight(patch.score(query, key, product), note(PEAK, j, r), note(SHIFT, j, r));
          if constexpr (IS_EARLY) d_weights[j][r] = own * patch.slope(query, key, product) * (d_weights[j][r] * factor - note(EXPECTED, j, r));
          weights[j][r] = own * factor;
        });
        if constexpr (OF_KEYS) await<0>(d_weights);
        hide(weights);
        if constexpr (IS_EARLY) hide(d_weights);
        Weights narrow_weights, d_scores;
        if constexpr (OF_VALUES) pair.second.as_left(narrow_weights, weights), pair.second.blend(dv, narrow_weights);
        if constexpr (OF_KEYS) {
          EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] = IS_EARLY ? d_weights[j][r] : weights[j][r] * (d_weights[j][r] - note(EXPECTED, j, r));
          pair.first.as_left(d_scores, weights), pair.first.blend(dk, d_scores);
          await<0>(dk);
        }
        if constexpr (OF_VALUES) await<0>(dv);
      }
      shared.ring.release(step);
      keep(step + AHEAD, next);
    }
    EACH(half, 2) if (Kernel::PADDED && top + own_row(half) < kernel.keys() && !kernel.keeps(at.batch, top + own_row(half))) {
      EACH(j, Keys<OWN>::GROUPS) EACH(r, 2) dk[j][2 * half + r] = 0;
      EACH(j, Values<OWN>::GROUPS) EACH(r, 2) dv[j][2 * half + r] = 0;
    }
    if constexpr (OF_KEYS) shared.k.deliver(dk, Kernel::SCALE, Kernel::SCALE, kernel.dk(at.batch, at.head), top);
    if constexpr (OF_VALUES) shared.v.deliver(dv, 1, 1, kernel.dv(at.batch, at.head), top);
  }
};
