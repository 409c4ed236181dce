// The two ways in which a warp of the sm_90a product finishes its accumulators. Each is asked to
// `prepare` before a tile's products, to `finish` after them, and to `drain` after the last tile.

// A warp's share of a tile: 16 rows of each slab of 64, from (top, left) of one of the results.
template <class Index>
struct Patch {
  Index matrix, top, left;
};

// Turns the accumulators into rows, CHUNK columns at a time, for loads and stores of whole vectors.
template <class Kernel>
struct RowEpilogue {
  using Index = typename Kernel::Index;
  static constexpr int ACCUMULATORS = Kernel::ACCUMULATORS, N = Kernel::TILE_N / ACCUMULATORS, SLABS = Kernel::TILE_M / 64 / Kernel::TEAM_GROUPS;
  // A chunk's 16 rows take passes of STEP.
  static constexpr int CHUNK = Kernel::CHUNK, LANES = Kernel::LANES, WIDTH = CHUNK / LANES, STEP = 32 / WIDTH;
  // Whether there are registers to load for one chunk while the one before it is finished.
  static constexpr bool LOADS_AHEAD = Kernel::LOADS_AHEAD;
  using Loads = typename Kernel::template Loads<16 / STEP>;
  using Staging = float[ACCUMULATORS][16 * CHUNK];

  Loads next;

  TW_INLINE RowEpilogue(const Kernel&) {}

  // Where a row's column lies in the staging area: free of bank conflicts going in and coming out.
  static TW_INLINE int staged(int row, int col) {
    const int unit = col / 4;
    return row * CHUNK + (unit ^ unit / 8 ^ row % 4 * 2 ^ (CHUNK == 32 ? row % 2 : 0)) * 4 + col % 4;
  }

  // Part p of a warp's work is slab p % SLABS of chunk p / SLABS.
  static TW_INLINE void fetch(const Kernel& kernel, Loads& loads, Patch<Index> patch, int part) {
    const int lane = threadIdx.x % 32;
    const Index rows = kernel.sizes().m, base = patch.matrix * rows;
    loads = {};
    kernel.fetch(loads, base + patch.top + part % SLABS * 64 + lane / WIDTH, STEP, base + rows, (patch.left + part / SLABS * CHUNK) / LANES + lane % WIDTH);
  }

  // Bringing the rest into L2 this early only pushes out the operands.
  TW_INLINE void prepare(const Kernel& kernel, Patch<Index> patch) {
    next = {};
    if constexpr (LOADS_AHEAD) fetch(kernel, next, patch, 0);
  }

  TW_INLINE void finish(const Kernel& kernel, Patch<Index> patch, float (&sums)[SLABS][ACCUMULATORS * N / 8][4], Staging& staging) {
    const int lane = threadIdx.x % 32, row = lane / WIDTH, col = lane % WIDTH * LANES;
    const Index rows = kernel.sizes().m, base = patch.matrix * rows;
    const auto accumulator = [&](int number, int i, float (&values)[LANES]) {
      EACH(part, LANES / 4) {
        Pack<float, 4> pack;
        pack.read(staging[number] + staged(row + i * STEP, col + part * 4));
        EACH(l, 4) values[part * 4 + l] = pack[l];
      }
    };
    _Pragma("unroll 1") for (int chunk = 0; chunk < N / CHUNK; chunk++) {
      const Index group = (patch.left + chunk * CHUNK + col) / LANES;
      float columns[Kernel::SUMS + 1][LANES] = {};
      _Pragma("unroll 1") for (int slab = 0; slab < SLABS; slab++) {
        const int part = chunk * SLABS + slab;
        Loads loads = next;
        if constexpr (!LOADS_AHEAD) fetch(kernel, loads, patch, part);
        else if (part + 1 < N / CHUNK * SLABS) fetch(kernel, next, patch, part + 1);
        __syncwarp();
        // Registers cannot be indexed, so each choice has its own stores.
        EACH(c, N / CHUNK) EACH(s, SLABS) if (c * SLABS + s == part) {
          EACH(number, ACCUMULATORS) EACH(j, CHUNK / 8) EACH(half, 2) {
            const float* pair = &sums[s][(number * N + c * CHUNK) / 8 + j][2 * half];
            ptx::store_pair(staging[number] + staged(lane / 4 + 8 * half, 8 * j + lane % 4 * 2), pair[0], pair[1]);
          }
        }
        __syncwarp();
        kernel.finish(loads, base + patch.top + slab * 64 + row, STEP, base + rows, group, accumulator, columns);
      }
      if constexpr (Kernel::SUMS > 0) store_sums(kernel, patch.top / 64, patch.left + chunk * CHUNK, columns, staging);
    }
  }

  // The warpgroup adds up its threads' sums through its staging areas, which are neighbours. Whatever the
  // tile, there is a row of partial sums for each slab; the first of a warpgroup's takes all.
  static TW_INLINE void store_sums(const Kernel& kernel, Index first_slab, Index left, float (&columns)[Kernel::SUMS + 1][LANES], Staging& staging) {
    constexpr int AT_ONCE = 16 / STEP;
    const int lane = threadIdx.x % 32;
    const Sizes<Index> size = kernel.sizes();
    const Staging* all = &staging - threadIdx.x / 32 % 4;
    EACH(round, (Kernel::SUMS + AT_ONCE - 1) / AT_ONCE) {
      const int count = least(AT_ONCE, Kernel::SUMS - round * AT_ONCE);
      __syncwarp();
      EACH(s, AT_ONCE) if (s < count) packed<float>(columns[round * AT_ONCE + s]).write(staging[0] + s * STEP * CHUNK + lane * LANES);
      ptx::sync_warpgroup();
      EACH(turn, (AT_ONCE * CHUNK + 127) / 128) {
        const int own = turn * 128 + threadIdx.x % 128, s = own / CHUNK, col = own % CHUNK;
        if (turn * 128 >= count * CHUNK || s >= count || left + col >= size.n) continue;
        float sums[4] = {};
        EACH(warp, 4) EACH(row, STEP) sums[warp] += all[warp][0][(s * STEP + row) * CHUNK + col];
        float* partials = kernel.partial_sums(round * AT_ONCE + s) + left + col;
        EACH(slab, SLABS) if ((first_slab + slab) * 64 < size.m) partials[(first_slab + slab) * size.n] = slab > 0 ? 0.f : (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
      ptx::sync_warpgroup();
    }
  }

  TW_INLINE void drain() {}
};

// Computes on the accumulators where they are. Boxes of 16 rows by CHUNK columns of 16-bit results
// pass through a ring of SLOTS to the tensor memory accelerator, which stores them while the next
// tile is multiplied.
template <class Kernel>
struct DirectEpilogue {
  using Index = typename Kernel::Index;
  static constexpr int ACCUMULATORS = Kernel::ACCUMULATORS, N = Kernel::TILE_N / ACCUMULATORS, SLABS = Kernel::TILE_M / 64 / Kernel::TEAM_GROUPS;
  static constexpr int CHUNK = Kernel::CHUNK, UNITS = CHUNK / 8, STORES = Kernel::STORES, SLOTS = Kernel::SLOTS;
  using Loads = typename Kernel::template Loads<2>;
  using Staging = unsigned short[SLOTS][STORES][16 * CHUNK];

  // What the columns of the next chunk need. No row has loads of its own.
  Loads next[UNITS];
  int slot = 0;
  bool stores[STORES];

  TW_INLINE DirectEpilogue(const Kernel& kernel) {
    EACH(s, STORES) {
      stores[s] = threadIdx.x % 32 == 0 && kernel.may_store(s);
      if (threadIdx.x == 0) ptx::prefetch_map(kernel.store_map(s));
    }
  }

  static TW_INLINE Index group(Patch<Index> patch, int chunk, int unit) { return (patch.left + chunk * CHUNK + unit * 8) / 2 + threadIdx.x % 4; }

  TW_INLINE void fetch(const Kernel& kernel, Patch<Index> patch, int chunk, int unit) {
    next[unit] = {};
    kernel.fetch(next[unit], 0, 0, 1, group(patch, chunk, unit));
  }

  TW_INLINE void prepare(const Kernel& kernel, Patch<Index> patch) { EACH(unit, UNITS) fetch(kernel, patch, 0, unit); }

  TW_INLINE void finish(const Kernel& kernel, Patch<Index> patch, float (&sums)[SLABS][ACCUMULATORS * N / 8][4], Staging& staging) {
    const int lane = threadIdx.x % 32, row = lane % 16, swizzle = CHUNK == 64 ? row % 8 : row / 2 % 4;
    const Index rows = kernel.sizes().m, base = patch.matrix * rows;
    EACH(chunk, N / CHUNK) EACH(slab, SLABS) {
      const Index top = patch.top + slab * 64;
      unsigned words[UNITS][STORES][2];
      EACH(unit, UNITS) {
        const auto accumulator = [&](int number, int i, float (&values)[2]) { EACH(l, 2) values[l] = sums[slab][number * N / 8 + chunk * UNITS + unit][2 * i + l]; };
        kernel.finish(next[unit], base + top + lane / 4, 8, base + rows, group(patch, chunk, unit), accumulator, words[unit]);
        if (slab == SLABS - 1 && chunk + 1 < N / CHUNK) fetch(kernel, patch, chunk + 1, unit);
      }
      if (lane == 0) ptx::wait_stores_read<SLOTS - 1>();
      __syncwarp();
      EACH(s, STORES) EACH(pair, UNITS / 2) {
        const auto &low = words[2 * pair][s], &high = words[2 * pair + 1][s];
        ptx::store_matrices(staging[slot][s] + row * CHUNK + (2 * pair + lane / 16 ^ swizzle) * 8, low[0], low[1], high[0], high[1]);
      }
      ptx::publish_shared();
      __syncwarp();
      EACH(s, STORES) if (stores[s] && top < rows) ptx::store_box(kernel.store_map(s), patch.left + chunk * CHUNK, top, patch.matrix, staging[slot][s]);
      if (lane == 0) ptx::commit_stores();
      slot = slot + 1 == SLOTS ? 0 : slot + 1;
    }
  }

  TW_INLINE void drain() { if (threadIdx.x % 32 == 0) ptx::wait_stores_read<0>(); }
};
