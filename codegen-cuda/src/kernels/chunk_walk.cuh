// Linear attention's walks over one head's chunks, and the inverses that the delta rule's need.
// `ir/src/graph/chunked.rs` has the formulas.

// A block has 64 rows of the state, which never leave its registers. A warp's rows, and its columns of the
// values, depend on no other's; so it holds everything transposed, and only right operands are shared.
template <class Kernel>
struct ChunkWalk {
  using T = typename Kernel::Element;
  using Place = ChunkPlace<Kernel>;
  using Keys = ChunkTile<T, Kernel::WIDTH, Kernel::EXACT>;
  using Tile = ChunkTile<T, CHUNK, Kernel::EXACT>;
  using Square = typename Tile::Square;
  static constexpr int STAGES = Kernel::STAGES, THREADS = 128, SLABS = (Kernel::VALUE_WIDTH + CHUNK - 1) / CHUNK;
  static constexpr bool ASKS = Kernel::ASKS, CORRECTS = Kernel::CORRECTS;

  struct Shared {
    Keys sides[STAGES][1 + ASKS];
    // Each stage's values and perhaps its inverse; last, the weights within a chunk.
    Tile tiles[STAGES * (1 + CORRECTS) + ASKS];
    Gates gates[STAGES];
  };
  static_assert(sizeof(Shared) == Kernel::SHARED_BYTES, "the launch has other shared memory");

  struct Stage {
    Keys &k, &q;
    Tile &values, &inverse, &weights;
    Gates& gates;

    static TW_INLINE Stage of(int step) {
      auto& all = *(Shared*)ptx::dynamic_shared();
      const int own = step % STAGES, first = own * (1 + CORRECTS);
      return {all.sides[own][0], all.sides[own][ASKS], all.tiles[first], all.tiles[first + CORRECTS], all.tiles[STAGES * (1 + CORRECTS) - 1 + ASKS], all.gates[own]};
    }

    template <bool WITH_QUERIES>
    TW_INLINE void load(Place place, const T* all_values, int col) const {
      k.template load<THREADS>(place.keys(place.kernel.keys()));
      values.template load<THREADS>(place.values(all_values, col));
      if constexpr (WITH_QUERIES) q.template load<THREADS>(place.keys(place.kernel.queries()));
      if constexpr (CORRECTS) inverse.template load<THREADS>(place.square(place.kernel.inverses()));
      place.load(gates);
    }

    TW_INLINE void start_weights(Square& products) const { k.add_scores(products, q, 0, threadIdx.x / 32); }

    // The warp's rows of the weights. They are ready once the tiles are shared.
    TW_INLINE void weigh(const Square& products) const {
      EACH(j, CHUNK / 8) EACH(half, 2) {
        const int query = chunk_row(half);
        float both[2];
        EACH(r, 2) {
          const float weight = products[j][2 * half + r] * gates.between(own_col(j, r), query);
          both[r] = own_col(j, r) <= query ? weight : 0;
        }
        packed<T>(both).write(weights.element(query, own_col(j, 0)));
      }
    }

    // Writes a transposed result, by way of the warp's own columns of the values.
    TW_INLINE void deliver(Square& result, Window<T> to) const {
      constexpr int LANES = Tile::LANES, UNITS = 16 / LANES;
      __syncwarp();
      values.write_transposed(result);
      __syncwarp();
      EACH(i, CHUNK * UNITS / 32) {
        const int row = i * (32 / UNITS) + threadIdx.x % 32 / UNITS, unit = threadIdx.x / 32 * UNITS + threadIdx.x % UNITS;
        if (row < to.rows && unit * LANES < to.cols) *(uint4*)(to.first + row * to.pitch + unit * LANES) = *(uint4*)values.at(row, unit);
      }
    }
  };

  const Kernel& kernel;
  // Among all sequences' heads; and the first of the block's columns of the values.
  int head, col;
  typename Keys::Wide state = {};

  TW_INLINE ChunkWalk(const Kernel& kernel, int walk) : kernel(kernel), head(walk / SLABS), col(walk % SLABS * CHUNK) {
    if constexpr (Kernel::RESUMES) {
      const auto first = Place::state(kernel.first(), head, col);
      each_element(state, [&](float& own, int row, int at) { own = load(first.first + row * first.pitch + at, row < first.rows && at < first.cols); });
    }
  }

  // Calls `visit(stage, place)` for `count` chunks, which lie `stride` apart.
  template <bool WITH_QUERIES, class Visit>
  TW_INLINE void walk(const T* values, int first, int count, int stride, Visit visit) {
    const auto place = [&](int step) { return Place{kernel, head / Kernel::HEADS, head % Kernel::HEADS, first + step * stride}; };
    const auto fetch = [&](int step) { Stage::of(step).template load<WITH_QUERIES>(place(step), values, col); };
    pipeline<STAGES>(count, fetch, [&](int step) { visit(Stage::of(step), place(step)); });
  }

  // What a chunk leaves besides the next state: nothing, its results, or its state and updates.
  enum Yield { NOTHING, RESULTS, STATES };

  template <Yield YIELD>
  TW_INLINE void advance(Stage stage, Place place) {
    constexpr bool ANSWERS = YIELD == RESULTS;
    const Gates& gates = stage.gates;
    Square products = {}, errors = {}, updates = {}, out = {};
    if constexpr (ANSWERS) stage.start_weights(products);
    if constexpr (CORRECTS) stage.k.add_scores(errors, state);
    if constexpr (ANSWERS) {
      await<CORRECTS>(products);
      stage.weigh(products);
      stage.q.add_scores(out, state);
    } else if constexpr (YIELD == STATES) Place::state(kernel.result0(), place.number(), col).put(state);
    if constexpr (CORRECTS) {
      Square values;
      stage.values.read_transposed(values);
      await<ANSWERS>(errors);
      EACH(j, CHUNK / 8) EACH(r, 4) errors[j][r] = gates.rates[own_col(j, r)] * fmaf(-gates.since(own_col(j, r)), errors[j][r], values[j][r]);
      stage.inverse.template add_scores<LOWER>(updates, errors);
    } else stage.values.read_transposed(updates);
    const float whole = gates.since(CHUNK - 1);
    each_element(state, [&](float& own, int, int) { own *= whole; });
    if constexpr (ANSWERS) {
      await<CORRECTS>(out);
      each_element(out, [&](float& own, int, int at) { own *= gates.since(at); });
      share_tiles();
    }
    await<0>(updates);
    if constexpr (ANSWERS) stage.weights.template add_scores<LOWER>(out, updates);
    else if constexpr (CORRECTS && YIELD == STATES) stage.deliver(updates, place.values(kernel.result1(), col));
    each_element(updates, [&](float& own, int, int at) { own *= gates.until(at); });
    stage.k.add_blend(state, updates);
    if constexpr (ANSWERS) {
      await<1>(out);
      stage.deliver(out, place.values(kernel.result0(), col));
    }
    await<0>(state);
  }

  template <Yield YIELD>
  TW_INLINE void advance_over(int first, int end) {
    walk<YIELD == RESULTS>(kernel.values(), first, end - first, 1, [&](Stage stage, Place place) { advance<YIELD>(stage, place); });
  }

  static TW_INLINE void replay(const Kernel& kernel, int block) { ChunkWalk(kernel, block).template advance_over<STATES>(0, Place::chunks(kernel)); }

  // Where there are blocks to spare, several share a walk. Each hurries the state to its own stretch, so
  // the later stretches are shorter.
  static TW_INLINE void forward(const Kernel& kernel, int block) {
    constexpr float SAVED = CORRECTS ? 0.55f : 0.7f;
    const int walks = kernel.batch() * Kernel::HEADS * SLABS, stretches = gridDim.x / walks, stretch = block / walks;
    const auto weight = [](int count) {
      float sum = 0;
      while (count-- > 0) sum = fmaf(sum, SAVED, 1);
      return sum;
    };
    const int chunks = Place::chunks(kernel), first = chunks * (weight(stretch) / weight(stretches));
    const int end = stretch + 1 < stretches ? (int)(chunks * (weight(stretch + 1) / weight(stretches))) : chunks;
    if (stretch >= stretches || (first == end && stretch + 1 < stretches)) return;
    ChunkWalk own(kernel, block % walks);
    own.template advance_over<NOTHING>(0, first);
    __syncthreads();
    own.template advance_over<RESULTS>(first, end);
    if (stretch + 1 == stretches) Place::state(kernel.result1(), own.head, own.col).put(own.state);
  }

  static TW_INLINE void reverse(const Kernel& kernel, int block) {
    ChunkWalk own(kernel, block);
    auto& d_state = own.state;
    const int chunks = Place::chunks(kernel), col = own.col;
    own.template walk<true>(kernel.out_gradients(), chunks - 1, chunks, -1, [&](Stage stage, Place place) {
      const Gates& gates = stage.gates;
      Square products = {}, d_updates = {}, d_out;
      stage.start_weights(products);
      stage.k.add_scores(d_updates, d_state);
      Place::state(kernel.result0(), place.number(), col).put(d_state);
      await<1>(products);
      stage.weigh(products);
      await<0>(d_updates);
      each_element(d_updates, [&](float& own, int, int at) { own *= gates.until(at); });
      stage.values.read_transposed(d_out);
      share_tiles();
      stage.weights.template add_blend<LOWER>(d_updates, d_out);
      const float whole = gates.since(CHUNK - 1);
      each_element(d_state, [&](float& own, int, int) { own *= whole; });
      each_element(d_out, [&](float& own, int, int at) { own *= gates.since(at); });
      stage.q.add_blend(d_state, d_out);
      await<1>(d_updates);
      if constexpr (CORRECTS) {
        Square d_errors = {};
        stage.inverse.template add_blend<LOWER>(d_errors, d_updates);
        await<0>(d_errors);
        stage.deliver(d_errors, place.values(kernel.result1(), col));
        each_element(d_errors, [&](float& own, int, int at) { own *= -gates.rates[at] * gates.since(at); });
        stage.k.add_blend(d_state, d_errors);
      } else stage.deliver(d_updates, place.values(kernel.result1(), col));
      await<0>(d_state);
    });
    Place::state(kernel.result2(), own.head, col).put(d_state);
  }
};

// A block inverts one chunk's matrix by substitution in f32, with a column in each thread's registers.
template <class Kernel>
struct Inversion {
  using T = typename Kernel::Element;
  using Keys = ChunkTile<T, Kernel::WIDTH, Kernel::EXACT>;

  struct Shared {
    Keys k;
    Gates gates;
    float columns[CHUNK][CHUNK + 4];
  };
  static_assert(sizeof(Shared) == Kernel::SHARED_BYTES, "the launch has other shared memory");

  static TW_INLINE void run(const Kernel& kernel, int block) {
    auto& shared = *(Shared*)ptx::dynamic_shared();
    const int chunks = ChunkPlace<Kernel>::chunks(kernel), rest = block / Kernel::HEADS, warp = threadIdx.x / 32;
    const ChunkPlace<Kernel> place{kernel, quotient(rest, chunks), block % Kernel::HEADS, remainder_of(rest, chunks)};
    shared.k.template load<128>(place.keys(kernel.keys()));
    place.load(shared.gates);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    share_tiles();
    typename Keys::Square products = {};
    shared.k.add_scores(products, shared.k, warp, 3);
    await<0>(products);
    each_element(products, [&](float& own, int col, int row) {
      shared.columns[col][row] = row > col ? own * shared.gates.rates[row] * shared.gates.between(col, row) : 0;
    });
    __syncthreads();
    if (threadIdx.x >= CHUNK) return;
    T* const to = place.square(kernel.result0()).first + threadIdx.x;
    float own[CHUNK];
    EACH(row, CHUNK) own[row] = row == threadIdx.x;
    EACH(known, CHUNK) {
      store(to + known * CHUNK, own[known]);
      if (known >= 32 * warp) EACH(i, CHUNK / 4) if (4 * i + 3 > known) {
        Pack<float, 4> below;
        below.read(shared.columns[known] + 4 * i);
        EACH(l, 4) if (4 * i + l > known) own[4 * i + l] = fmaf(-below[l], own[known], own[4 * i + l]);
      }
    }
  }
};
