// The gradients of linear attention's queries, keys and gates, for one chunk whose state and whose next
// state's gradient are known. A warpgroup has each role: that of the queries, that of the keys as they write
// to the state, and with the delta rule that of the keys as they read it. A step is 64 columns of one head's values.
template <class Kernel>
struct KeyGradients {
  using T = typename Kernel::Element;
  using Place = ChunkPlace<Kernel>;
  static constexpr bool CORRECTS = Kernel::CORRECTS;
  static constexpr int PARTS = Kernel::PARTS, PART = Kernel::WIDTH / PARTS, SHARING = Kernel::SHARING, STAGES = Kernel::STAGES;
  static constexpr int ROLES = 2 + CORRECTS, THREADS = 128 * ROLES, SLABS = (Kernel::VALUE_WIDTH + CHUNK - 1) / CHUNK;
  using Keys = ChunkTile<T, PART, Kernel::EXACT>;
  using Tile = ChunkTile<T, CHUNK, Kernel::EXACT>;
  using Wide = typename Keys::Wide;
  using Square = typename Tile::Square;
  enum Role { ASKING, WRITING, READING };

  struct Shared {
    Keys q, k;
    // The state, and the next one's gradient.
    Keys states[STAGES][2];
    // Each role's left operand: the results' gradient, the updates, and the gradient of what the inverse multiplies.
    Tile lefts[STAGES][ROLES];
    Gates gates[STAGES];
    // Each role's gradient times what it is of, and then each warp's share in the gradient of the whole chunk's decay.
    float dots[4][CHUNK];
  };
  static_assert(sizeof(Shared) == Kernel::SHARED_BYTES, "the launch has other shared memory");
  static TW_INLINE Shared& shared() { return *(Shared*)ptx::dynamic_shared(); }

  // The thread's share of its rows' products with those of `tile`.
  static TW_INLINE void dots_with(float (&dots)[2], const Wide& sums, Keys& tile) {
    EACH(half, 2) {
      dots[half] = 0;
      EACH(j, Keys::GROUPS) EACH(r, 2) dots[half] = fmaf(sums[j][2 * half + r], tile.pair(j, half)[r], dots[half]);
    }
  }

  // The thread's share of the sum of the two tiles' products, element by element.
  static TW_INLINE float inner_product(Keys (&tiles)[2]) {
    float sum = 0;
    for (int number = threadIdx.x; number < CHUNK * Keys::UNITS; number += THREADS) {
      Pack<T, Keys::LANES> units[2];
      EACH(side, 2) units[side].read(tiles[side].at(number / Keys::UNITS, number % Keys::UNITS));
      EACH(l, Keys::LANES) sum = fmaf(units[0][l], units[1][l], sum);
    }
    return sum;
  }

  static TW_INLINE void run(const Kernel& kernel, int block) {
    constexpr int RUNS = Kernel::HEADS / SHARING;
    const int part = block % PARTS, rest = block / PARTS / RUNS, chunks = Place::chunks(kernel), col = part * PART;
    const auto place = [&](int step) { return Place{kernel, quotient(rest, chunks), block / PARTS % RUNS * SHARING + step / SLABS, remainder_of(rest, chunks)}; };
    const auto fetch = [&](int step) {
      const Place own = place(step);
      const int stage = step % STAGES, row = step % SLABS * CHUNK;
      shared().states[stage][0].template load<THREADS>(Place::state(kernel.states(), own.number(), row, col, PART));
      shared().states[stage][1].template load<THREADS>(Place::state(kernel.state_gradients(), own.number(), row, col, PART));
      shared().lefts[stage][ASKING].template load<THREADS>(own.values(kernel.out_gradients(), row));
      shared().lefts[stage][WRITING].template load<THREADS>(own.values(kernel.values(), row));
      if constexpr (CORRECTS) shared().lefts[stage][READING].template load<THREADS>(own.values(kernel.value_gradients(), row));
      own.load(shared().gates[stage]);
    };
    shared().q.template load<THREADS>(place(0).keys(kernel.queries(), col, PART));
    shared().k.template load<THREADS>(place(0).keys(kernel.keys(), col, PART));

    const int role = group_row() / CHUNK, warp = threadIdx.x % 128 / 32;
    const bool writes = role == WRITING;
    // What a key writes is read by later positions; the other roles read earlier ones.
    const int first = writes ? warp : 0, last = writes ? 3 : warp;
    Wide total = {}, sums = {};
    Square pairs = {};
    float of_whole = 0;
    pipeline<STAGES>(SHARING * SLABS, fetch, [&](int step) {
      auto& lefts = shared().lefts[step % STAGES];
      const Gates& gates = shared().gates[step % STAGES];
      shared().states[step % STAGES][writes].add_blend(sums, lefts[role]);
      lefts[writes ? ASKING : WRITING].add_scores(pairs, lefts[role], first, last);
      of_whole = fmaf(gates.since(CHUNK - 1), inner_product(shared().states[step % STAGES]), of_whole);
      await<0>(sums), await<0>(pairs);
      if (step % SLABS < SLABS - 1) return;

      float dots[2], fades[2];
      EACH(half, 2) fades[half] = writes ? gates.until(chunk_row(half)) : gates.since(chunk_row(half));
      EACH(j, Keys::GROUPS) EACH(r, 4) sums[j][r] *= fades[r / 2];
      if (writes) dots_with(dots, sums, shared().k), of_whole += dots[0] + dots[1];
      EACH(j, CHUNK / 8) EACH(r, 4) {
        const int own = chunk_row(r / 2), other = own_col(j, r), from = writes ? own : other, to = writes ? other : own;
        const float fade = gates.between(from, to);
        pairs[j][r] = from + (role == READING) <= to ? pairs[j][r] * fade : 0;
      }
      (writes ? shared().q : shared().k).add_blend(sums, pairs, first, last);
      await<0>(sums);
      if constexpr (CORRECTS) {
        // What a key reads, earlier keys have written.
        __syncthreads();
        if (role == READING) {
          each_element(pairs, [&](float& own, int row, int) { own *= -gates.rates[row]; });
          lefts[READING].write_transposed(pairs);
        }
        share_tiles();
        if (writes) shared().k.add_blend(sums, lefts[READING], first, last), await<0>(sums);
      }
      dots_with(dots, sums, role == ASKING ? shared().q : shared().k);
      finish_gates(place(step), part, gates, dots, of_whole);

      if constexpr (SHARING > 1) {
        EACH(j, Keys::GROUPS) EACH(r, 4) total[j][r] += sums[j][r], sums[j][r] = 0;
        EACH(j, CHUNK / 8) EACH(r, 4) pairs[j][r] = 0;
        of_whole = 0;
      }
    });

    Wide& result = SHARING == 1 ? sums : total;
    if constexpr (CORRECTS) {
      static_assert(SHARING == 1, "the rates are one head's");
      // The states are no longer needed, and have room for it.
      float* const passed = (float*)shared().states + threadIdx.x % 128 * 4;
      if (role == READING) EACH(j, Keys::GROUPS) packed<float>(result[j]).write(passed + 512 * j);
      __syncthreads();
      if (writes) EACH(j, Keys::GROUPS) {
        Pack<float, 4> read;
        read.read(passed + 512 * j);
        EACH(r, 4) result[j][r] = fmaf(-shared().gates[0].rates[chunk_row(r / 2)], read[r], result[j][r]);
      }
    }
    if (role != READING) place(0).template of_sequence<Kernel::WIDTH, SHARING>(writes ? kernel.result1() : kernel.result0(), col, PART).put(result);
  }

  static TW_INLINE void finish_gates(Place place, int part, const Gates& gates, const float (&own)[2], float of_whole) {
    auto& dots = shared().dots;
    EACH(half, 2) {
      const float dot = over_row<Sum>(own[half]);
      if (threadIdx.x % 4 == 0) dots[threadIdx.x / 128][chunk_row(half)] = dot;
    }
    EACH(bit, 5) of_whole += __shfl_xor_sync(~0u, of_whole, 1 << bit);
    if (threadIdx.x % 32 == 0) dots[3][threadIdx.x / 32] = of_whole;
    __syncthreads();
    const int at = threadIdx.x;
    if (at >= CHUNK) return;
    const Kernel& kernel = place.kernel;
    const i64 to = ((i64)part * kernel.batch() * Kernel::HEADS * Place::chunks(kernel) + place.number()) * CHUNK + at;
    float d_decay = dots[ASKING][at] - dots[WRITING][at];
    if (at == CHUNK - 1) EACH(warp, THREADS / 32) d_decay += dots[3][warp];
    if constexpr (CORRECTS) d_decay -= gates.rates[at] * dots[READING][at], kernel.result3()[to] = -dots[READING][at];
    kernel.result2()[to] = d_decay;
  }
};
