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

    TW_INLINE void load(Place place, const T* all_values, int col) const {
      k.template load<THREADS>(place.keys(place.kernel.keys()));
      values.template load<THREADS>(place.values(all_values, col));
      if constexpr (ASKS) q.template load<THREADS>(place.keys(place.kernel.queries()));
      if constexpr (CORRECTS) inverse.template load<THREADS>(place.square(place.kernel.inverses()));
      place.load(gates);
    }

    // The warp's rows of the weights. They are ready after the next barrier.
    TW_INLINE void weigh() const {
      Square products = {};
      const int last = threadIdx.x / 32;
      k.add_scores(products, q, 0, last);
      EACH(j, CHUNK / 8) if (j / 2 <= last) EACH(half, 2) {
        const int query = chunk_row(half);
        float both[2];
        EACH(r, 2) both[r] = own_col(j, r) <= query ? products[j][2 * half + r] * gates.between(own_col(j, r), query) : 0;
        packed<T>(both).write(weights.element(query, own_col(j, 0)));
      }
    }

    TW_INLINE float value(int col, int at) const { return ::load(values.element(at, col), true); }

    // Writes a transposed result, by way of the warp's own columns of the values.
    TW_INLINE void deliver(Square& result, Window<T> to) const {
      constexpr int LANES = Tile::LANES, UNITS = 16 / LANES;
      each_element(result, [&](float& own, int col, int at) { store(values.element(at, col), own); });
      __syncwarp();
      EACH(i, CHUNK * UNITS / 32) {
        const int row = i * (32 / UNITS) + threadIdx.x % 32 / UNITS, unit = threadIdx.x / 32 * UNITS + threadIdx.x % UNITS;
        if (row < to.rows && unit * LANES < to.cols) *(uint4*)(to.first + row * to.pitch + unit * LANES) = *(uint4*)values.at(row, unit);
      }
    }
  };

  // Calls `visit(stage, place, col, state)` for each chunk, and leaves the state in `last` if there is one.
  template <bool IS_REVERSED, class Visit>
  static TW_INLINE void walk(const Kernel& kernel, int block, const T* values, float* last, Visit visit) {
    const int col = block % SLABS * CHUNK, head = block / SLABS, chunks = Place::chunks(kernel);
    const auto place = [&](int step) { return Place{kernel, head / Kernel::HEADS, head % Kernel::HEADS, IS_REVERSED ? chunks - 1 - step : step}; };
    typename Keys::Wide state = {};
    if constexpr (Kernel::RESUMES) {
      const auto first = Place::state(kernel.first(), head, col);
      each_element(state, [&](float& own, int row, int at) { own = load(first.first + row * first.pitch + at, row < first.rows && at < first.cols); });
    }
    pipeline<STAGES>(chunks, [&](int step) { Stage::of(step).load(place(step), values, col); }, [&](int step) { visit(Stage::of(step), place(step), col, state); });
    if (last) Place::state(last, head, col).put(state);
  }

  // Gives the results if it ASKS, and otherwise each chunk's state and updates.
  static TW_INLINE void forward(const Kernel& kernel, int block) {
    float* last = nullptr;
    if constexpr (ASKS) last = kernel.result1();
    walk<false>(kernel, block, kernel.values(), last, [&](Stage stage, Place place, int col, typename Keys::Wide& state) {
      const Gates& gates = stage.gates;
      Square updates = {};
      if constexpr (ASKS) stage.weigh();
      else Place::state(kernel.result0(), place.number(), col).put(state);
      if constexpr (CORRECTS) {
        Square errors = {};
        stage.k.add_scores(errors, state);
        each_element(errors, [&](float& own, int col, int at) { own = gates.rates[at] * (stage.value(col, at) - gates.since(at) * own); });
        stage.inverse.template add_scores<LOWER>(updates, errors);
      } else each_element(updates, [&](float& own, int col, int at) { own = stage.value(col, at); });
      if constexpr (ASKS) {
        Square out = {};
        stage.q.add_scores(out, state);
        each_element(out, [&](float& own, int, int at) { own *= gates.since(at); });
        __syncthreads();
        stage.weights.template add_scores<LOWER>(out, updates);
        stage.deliver(out, place.values(kernel.result0(), col));
      } else if constexpr (CORRECTS) stage.deliver(updates, place.values(kernel.result1(), col));
      const float whole = gates.since(CHUNK - 1);
      each_element(state, [&](float& own, int, int) { own *= whole; });
      each_element(updates, [&](float& own, int, int at) { own *= gates.until(at); });
      stage.k.add_blend(state, updates);
    });
  }

  static TW_INLINE void reverse(const Kernel& kernel, int block) {
    walk<true>(kernel, block, kernel.out_gradients(), kernel.result2(), [&](Stage stage, Place place, int col, typename Keys::Wide& d_state) {
      const Gates& gates = stage.gates;
      Square d_updates = {}, d_out;
      stage.weigh();
      Place::state(kernel.result0(), place.number(), col).put(d_state);
      stage.k.add_scores(d_updates, d_state);
      each_element(d_updates, [&](float& own, int, int at) { own *= gates.until(at); });
      each_element(d_out, [&](float& own, int col, int at) { own = stage.value(col, at); });
      __syncthreads();
      stage.weights.template add_blend<LOWER>(d_updates, d_out);
      const float whole = gates.since(CHUNK - 1);
      each_element(d_state, [&](float& own, int, int) { own *= whole; });
      each_element(d_out, [&](float& own, int, int at) { own *= gates.since(at); });
      stage.q.add_blend(d_state, d_out);
      if constexpr (CORRECTS) {
        Square d_errors = {};
        stage.inverse.template add_blend<LOWER>(d_errors, d_updates);
        stage.deliver(d_errors, place.values(kernel.result1(), col));
        each_element(d_errors, [&](float& own, int, int at) { own *= -gates.rates[at] * gates.since(at); });
        stage.k.add_blend(d_state, d_errors);
      } else stage.deliver(d_updates, place.values(kernel.result1(), col));
    });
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
    __syncthreads();
    typename Keys::Square products = {};
    shared.k.add_scores(products, shared.k, warp, 3);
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
