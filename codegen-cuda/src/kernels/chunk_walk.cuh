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
      Square products = {}, errors = {}, updates = {}, out = {};
      if constexpr (ASKS) stage.start_weights(products);
      if constexpr (CORRECTS) stage.k.add_scores(errors, state);
      if constexpr (ASKS) {
        await<CORRECTS>(products);
        stage.weigh(products);
        stage.q.add_scores(out, state);
      } else Place::state(kernel.result0(), place.number(), col).put(state);
      if constexpr (CORRECTS) {
        Square values;
        stage.values.read_transposed(values);
        await<ASKS>(errors);
        EACH(j, CHUNK / 8) EACH(r, 4) errors[j][r] = gates.rates[own_col(j, r)] * (values[j][r] - gates.since(own_col(j, r)) * errors[j][r]);
        stage.inverse.template add_scores<LOWER>(updates, errors);
      } else stage.values.read_transposed(updates);
      const float whole = gates.since(CHUNK - 1);
      each_element(state, [&](float& own, int, int) { own *= whole; });
      if constexpr (ASKS) {
        await<CORRECTS>(out);
        each_element(out, [&](float& own, int, int at) { own *= gates.since(at); });
        share_tiles();
      }
      await<0>(updates);
      if constexpr (ASKS) stage.weights.template add_scores<LOWER>(out, updates);
      else if constexpr (CORRECTS) stage.deliver(updates, place.values(kernel.result1(), col));
      each_element(updates, [&](float& own, int, int at) { own *= gates.until(at); });
      stage.k.add_blend(state, updates);
      if constexpr (ASKS) {
        await<1>(out);
        stage.deliver(out, place.values(kernel.result0(), col));
      }
      await<0>(state);
    });
  }

  static TW_INLINE void reverse(const Kernel& kernel, int block) {
    walk<true>(kernel, block, kernel.out_gradients(), kernel.result2(), [&](Stage stage, Place place, int col, typename Keys::Wide& d_state) {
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
