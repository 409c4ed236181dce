// Flash attention. The gradients of the queries and those of the keys and values have a kernel each, which
// costs two products more than adding up across blocks would, and gives the same bits on every run.
template <class Kernel>
struct Attention {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  using Tiles = Feed<Kernel>;
  static constexpr int OWN = Kernel::OWN, STREAMED = Kernel::STREAMED;
  static constexpr bool CAUSAL = Kernel::CAUSAL, HAS_SCORE = Kernel::HAS_SCORE;
  static constexpr float TO_BASE_TWO = Modifiers<Kernel>::UNIT * LOG2_E;
  using Keys = typename Tiles::template Tile<OWN, FIRST>;
  using Values = typename Tiles::template Tile<OWN, SECOND>;
  template <class Tile> using Left = typename Tile::template Left<Kernel::HOLDS_OPERANDS>;
  using Scores = float[STREAMED / 8][4];
  using Streamed = typename Tiles::template Tile<STREAMED, FIRST>;
  using Weights = typename Streamed::Weights;

  template <class Begin>
  static TW_INLINE void run(const Kernel& kernel, int block, Begin begin) {
    Tiles::serve(kernel, block, begin, [&](Tiles& feed) {
      if constexpr (Kernel::OWNS_KEYS) key_gradients(kernel, feed);
      else if constexpr (Kernel::IS_GRADIENT) query_gradients(kernel, feed);
      else forward(kernel, feed);
    });
  }

  static TW_INLINE void run(const Kernel& kernel, int block) { run(kernel, block, [] {}); }

  // A score's exponential. `shift` is in base two, and includes the peak unless the score is the model's.
  static TW_INLINE float weight(float score, float peak, float shift) {
    return ptx::exp2_approx(fmaf(HAS_SCORE ? score - peak : score, TO_BASE_TWO, shift));
  }

  // Passes over a step that is nothing to the warpgroup.
  static TW_INLINE bool skips(Tiles& feed, int step) {
    if (feed.sees(step)) return false;
    feed.template streamed<FIRST>(step), feed.release(FIRST, step);
    feed.take_turn(), feed.pass_turn();
    feed.template streamed<SECOND>(step), feed.release(SECOND, step);
    return true;
  }

  // Which of a step's keys the thread's queries see.
  struct Sight {
    static constexpr int WORDS = (STREAMED + 31) / 32;
    Patch<Kernel> patch;
    // The first query's position among the keys, and how many of those there are.
    Index top, keys;
    // Each lane knows it for one key in 32.
    bool kept[WORDS];

    static TW_INLINE Sight of(const Tiles& feed, int step) {
      Sight sight{feed.patch(step), feed.start + feed.top, feed.keys};
      EACH(w, WORDS) {
        const Index own = sight.patch.streamed + 32 * w + threadIdx.x % 32;
        sight.kept[w] = Kernel::PADDED && own < feed.keys && feed.kernel.keeps(feed.batch, own);
      }
      return sight;
    }

    TW_INLINE void hide(Scores& scores, float hidden) const {
      const Index key = patch.streamed;
      patch.hide(scores, hidden);
      if constexpr (Kernel::PADDED) {
        EACH(w, WORDS) {
          const unsigned dropped = ~__ballot_sync(~0u, kept[w]);
          if (dropped) EACH(j, least(4, STREAMED / 8 - 4 * w)) EACH(r, 4) if (dropped >> own_col(j, r) & 1) scores[4 * w + j][r] = hidden;
        }
      } else if (key + STREAMED > keys || (CAUSAL && key + STREAMED - 1 > top + (int)threadIdx.x / 32 * 16)) {
        EACH(half, 2) {
          const int seen = (CAUSAL ? least<Index>(keys, top + own_row(half) + 1) : keys) - key - own_col(0, 0);
          EACH(j, STREAMED / 8) EACH(r, 2) if (8 * j + r >= seen) scores[j][2 * half + r] = hidden;
        }
      }
    }
  };

  // The running softmax of a thread's two rows.
  struct Softmax {
    float peaks[2] = {Modifiers<Kernel>::LOWEST, Modifiers<Kernel>::LOWEST}, totals[2] = {}, decays[2];
    bool has_grown;

    // Turns a step's products into weights.
    TW_INLINE void absorb(Scores& scores, const Sight& sight) {
      const auto& patch = sight.patch;
      patch.each([&](int j, int r, Index query, Index key) { scores[j][r] = patch.score(query, key, scores[j][r]); });
      sight.hide(scores, -TW_INFINITY);
      has_grown = false;
      EACH(half, 2) {
        float peak = peaks[half];
        EACH(j, STREAMED / 8) peak = Max::of(peak, Max::of(scores[j][2 * half], scores[j][2 * half + 1]));
        peak = over_row<Max>(peak);
        // A peak that is a little low does no harm, and spares rescaling.
        const float rise = (peak - peaks[half]) * TO_BASE_TWO;
        const bool stays = rise <= 6;
        decays[half] = stays ? 1 : ptx::exp2_approx(-rise), peaks[half] = stays ? peaks[half] : peak, has_grown |= !stays;
        totals[half] *= decays[half];
      }
      EACH(j, STREAMED / 8) EACH(r, 4) {
        const float shift = HAS_SCORE ? 0 : -peaks[r / 2] * TO_BASE_TWO;
        totals[r / 2] += scores[j][r] = weight(scores[j][r], peaks[r / 2], shift);
      }
      if constexpr (Kernel::HAS_FACTOR) patch.each([&](int j, int r, Index query, Index key) { scores[j][r] *= patch.factor(query, key); });
    }

    // Brings the results of earlier steps to the latest peaks.
    TW_INLINE void rescale(typename Values::Sums& out) const {
      if (__any_sync(~0u, has_grown)) EACH(j, Values::GROUPS) EACH(r, 4) out[j][r] *= decays[r / 2];
    }
  };

  static TW_INLINE void forward(const Kernel& kernel, Tiles& feed) {
    auto& own = feed.own();
    Left<Keys> q;
    q.take(own.first);
    typename Values::Sums out = {};
    Softmax softmax;
    _Pragma("unroll 1") for (int step = 0; step < feed.steps; step++) {
      if (skips(feed, step)) continue;
      Scores scores;
      Weights weights;
      auto& keys = feed.template streamed<FIRST>(step);
      const Sight sight = Sight::of(feed, step);
      feed.take_turn();
      keys.score(scores, q);
      feed.pass_turn();
      await<0>(scores);
      feed.release(FIRST, step);
      softmax.absorb(scores, sight);
      softmax.rescale(out);
      Streamed::as_left(weights, scores);
      // One step's values are blended while the next one's exponentials are taken.
      _Pragma("unroll 1") for (; Kernel::OVERLAPS && step + 1 < feed.steps && feed.sees(step + 1); step++) {
        auto& keys = feed.template streamed<FIRST>(step + 1);
        auto& values = feed.template streamed<SECOND>(step);
        const Sight sight = Sight::of(feed, step + 1);
        feed.take_turn();
        keys.score(scores, q);
        values.blend(out, weights);
        feed.pass_turn();
        await<1>(scores);
        feed.release(FIRST, step + 1);
        softmax.absorb(scores, sight);
        feed.settle(scores);
        await<0>(out);
        feed.release(SECOND, step);
        softmax.rescale(out);
        Streamed::as_left(weights, scores);
      }
      feed.template streamed<SECOND>(step).blend(out, weights);
      await<0>(out);
      feed.release(SECOND, step);
    }

    const Modifiers<Kernel> modifiers{kernel, feed.flat_head(0)};
    float shares[2];
    EACH(half, 2) {
      const Index query = feed.top + own_row(half);
      float peak = softmax.peaks[half] * modifiers.UNIT, total = over_row<Sum>(softmax.totals[half]);
      shares[half] = modifiers.finish(query, peak, total);
      if (threadIdx.x % 4 == 0 && query < kernel.queries()) modifiers.write_lse(query, peak, total);
    }
    own.second.deliver(out, shares[0], shares[1], kernel.out(feed.batch, feed.head), feed.top);
  }

  // Also leaves each query's result times its gradient in the scratch space, for `key_gradients`.
  static TW_INLINE void query_gradients(const Kernel& kernel, Tiles& feed) {
    // The four threads of a row take turns at its units.
    constexpr int LANES = Values::LANES, UNITS = Values::UNITS, TURNS = (UNITS + 3) / 4;
    const auto unit = [](int turn) { return 4 * turn + (int)threadIdx.x % 4; };
    const Index top = feed.top, head = feed.flat_head(0);
    Pack<T, LANES> results[2][TURNS];
    float peaks[2], shifts[2], expected[2] = {};
    EACH(half, 2) {
      const auto out = kernel.out(feed.batch, feed.head);
      const Index query = top + own_row(half);
      EACH(i, TURNS) if (query < out.count && unit(i) < UNITS) results[half][i].read(out.row(query) + unit(i) * LANES);
      const auto note = Notes<Kernel>::read(kernel, FIRST, head, query);
      peaks[half] = note.peak, shifts[half] = note.value;
    }
    auto& own = feed.own();
    Left<Keys> q;
    Left<Values> d_out;
    q.take(own.first), d_out.take(own.second);
    EACH(half, 2) {
      EACH(i, TURNS) if (unit(i) < UNITS) {
        Pack<T, LANES> gradient;
        gradient.read(own.second.at(own_row(half), unit(i)));
        EACH(l, LANES) expected[half] = fmaf(results[half][i][l], gradient[l], expected[half]);
      }
      expected[half] = over_row<Sum>(expected[half]), shifts[half] *= -LOG2_E;
      const Index query = top + own_row(half);
      if (threadIdx.x % 4 == 0 && query < kernel.queries()) kernel.scratch(head)[query] = expected[half];
    }

    typename Keys::Sums dq = {};
    _Pragma("unroll 1") for (int step = 0; step < feed.steps; step++) {
      if (skips(feed, step)) continue;
      auto& keys = feed.template streamed<FIRST>(step);
      auto& values = feed.template streamed<SECOND>(step);
      const Sight sight = Sight::of(feed, step);
      const auto& patch = sight.patch;
      Scores weights, d_weights, slopes;
      feed.take_turn();
      keys.score(weights, q);
      values.score(d_weights, d_out);
      feed.pass_turn();
      await<HAS_SCORE ? 0 : 1>(weights);
      patch.each([&](int j, int r, Index query, Index key) {
        slopes[j][r] = patch.slope(query, key, weights[j][r]);
        weights[j][r] = weight(patch.score(query, key, weights[j][r]), peaks[r / 2], shifts[r / 2]);
        if constexpr (!Kernel::GIVES_SCORES) weights[j][r] *= slopes[j][r];
      });
      if constexpr (!HAS_SCORE) feed.settle(weights);
      await<0>(d_weights);
      feed.release(SECOND, step);
      patch.each([&](int j, int r, Index query, Index key) { weights[j][r] *= d_weights[j][r] * patch.factor(query, key) - expected[r / 2]; });
      if constexpr (Kernel::GIVES_SCORES) {
        give_scores(kernel, patch, weights);
        EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] *= slopes[j][r];
      }
      sight.hide(weights, 0);
      Weights d_scores;
      keys.as_left(d_scores, weights);
      keys.blend(dq, d_scores);
      await<0>(dq);
      feed.release(FIRST, step);
    }
    own.first.deliver(dq, Kernel::SCALE, Kernel::SCALE, kernel.dq(feed.batch, feed.head), top);
  }

  static TW_INLINE void give_scores(const Kernel& kernel, const Patch<Kernel>& patch, const Scores& d_scores) {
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
  static TW_INLINE void key_gradients(const Kernel& kernel, Tiles& feed) {
    constexpr bool OF_KEYS = Kernel::OF_KEYS, OF_VALUES = Kernel::OF_VALUES;
    const Index top = feed.top, queries = kernel.queries();
    auto& own = feed.own();
    Left<Keys> k;
    Left<Values> v;
    k.take(own.first), v.take(own.second);
    typename Keys::Sums dk = {};
    typename Values::Sums dv = {};
    _Pragma("unroll 1") for (int step = 0; step < feed.steps; step++) {
      if (skips(feed, step)) continue;
      auto& q = feed.template streamed<FIRST>(step);
      auto& d_out = feed.template streamed<SECOND>(step);
      const auto& notes = feed.notes(step);
      auto patch = feed.patch(step);
      const Index first = patch.streamed;
      // Queries past the end are zeros with no gradient, so they need no mask unless the model scores them.
      if constexpr (HAS_SCORE && Kernel::RAGGED_QUERIES) if (first + STREAMED > queries) {
        patch.hide_where([&](int j, int r, Index, Index) { return first + own_col(j, r) >= queries; });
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
      feed.take_turn();
      q.score(weights, k);
      if constexpr (OF_KEYS) d_out.score(d_weights, v);
      feed.pass_turn();
      await<OF_KEYS && !HAS_SCORE && !IS_EARLY>(weights);
      if constexpr (IS_EARLY) await<0>(d_weights);
      patch.each([&](int j, int r, Index query, Index key) {
        const float product = weights[j][r], factor = patch.factor(query, key);
        const float own = weight(patch.score(query, key, product), notes.get(notes.PEAK, j, r), notes.get(notes.SHIFT, j, r));
        if constexpr (IS_EARLY) d_weights[j][r] = own * patch.slope(query, key, product) * (d_weights[j][r] * factor - notes.get(notes.EXPECTED, j, r));
        weights[j][r] = own * factor;
      });
      hide(weights);
      if constexpr (OF_KEYS) await<0>(d_weights);
      if constexpr (IS_EARLY) hide(d_weights);
      Weights narrow_weights, d_scores;
      if constexpr (OF_VALUES) d_out.as_left(narrow_weights, weights), d_out.blend(dv, narrow_weights);
      if constexpr (OF_KEYS) {
        EACH(j, STREAMED / 8) EACH(r, 4) weights[j][r] = IS_EARLY ? d_weights[j][r] : weights[j][r] * (d_weights[j][r] - notes.get(notes.EXPECTED, j, r));
        q.as_left(d_scores, weights), q.blend(dk, d_scores);
        await<0>(dk);
      }
      if constexpr (OF_VALUES) await<0>(dv);
      feed.release(FIRST, step), feed.release(SECOND, step);
    }
    EACH(half, 2) if (Kernel::PADDED && top + own_row(half) < kernel.keys() && !kernel.keeps(feed.batch, top + own_row(half))) {
      EACH(j, Keys::GROUPS) EACH(r, 2) dk[j][2 * half + r] = 0;
      EACH(j, Values::GROUPS) EACH(r, 2) dv[j][2 * half + r] = 0;
    }
    if constexpr (OF_KEYS) own.first.deliver(dk, Kernel::SCALE, Kernel::SCALE, kernel.dk(feed.batch, feed.head), top);
    if constexpr (OF_VALUES) own.second.deliver(dv, 1, 1, kernel.dv(feed.batch, feed.head), top);
  }
};
