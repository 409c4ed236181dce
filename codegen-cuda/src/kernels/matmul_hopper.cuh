// The sm_90a matrix product. Blocks are persistent. One thread feeds a ring of tiles through the
// tensor memory accelerator, and teams of warpgroups multiply them. Two teams take turns, so that
// one's epilogue hides behind the other's products. A cluster's blocks share one operand's loads.
template <class Kernel>
struct HopperMatmul {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int M = Kernel::TILE_M, N = Kernel::TILE_N, K = 64, STAGES = Kernel::STAGES;
  static constexpr int TEAMS = Kernel::TEAMS, GROUPS = Kernel::TEAM_GROUPS, SLABS = M / 64 / GROUPS;
  static constexpr int CLUSTER_M = Kernel::CLUSTER_M, CLUSTER_N = Kernel::CLUSTER_N, CLUSTER = CLUSTER_M * CLUSTER_N;
  static constexpr int CONSUMERS = TEAMS * GROUPS, SLAB_BYTES = 64 * K * sizeof(T);
  // A warp finishes 16 rows by CHUNK columns at a time, in passes of STEP rows.
  static constexpr int CHUNK = Kernel::CHUNK, LANES = Kernel::LANES, WIDTH = CHUNK / LANES, STEP = 32 / WIDTH;
  // Whether there are registers to load for one chunk while the one before it is finished.
  static constexpr bool LOADS_AHEAD = Kernel::LOADED_BYTES * CHUNK / 8 <= Kernel::SPARE_REGISTERS;
  using Loads = typename Kernel::template Loads<16 / STEP>;

  struct Stage { T a[M * K], b[Kernel::B_ROWS * K]; };
  struct Shared {
    Stage stages[STAGES];
    // Each warp turns its accumulators into rows here, CHUNK columns at a time.
    float staging[4 * CONSUMERS][16 * CHUNK];
    ptx::Barrier full[STAGES], empty[STAGES], turn[TEAMS];
  };
  static TW_INLINE Shared& shared() { return *(Shared*)ptx::dynamic_shared(); }

  struct Cursor {
    int stage = 0, parity = 0;
    TW_INLINE void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
    TW_INLINE void skip(int steps) { parity ^= (stage + steps) / STAGES & 1, stage = (stage + steps) % STAGES; }
  };

  struct Work : TilePlace { int first, steps; };

  // Calls `visit` with each of this block's tiles.
  template <class Visit>
  static TW_INLINE void for_each_tile(const Kernel& kernel, int block, Visit visit) {
    const Sizes<Index> size = kernel.sizes();
    const int down = count_of(size.m, M * CLUSTER_M), across = count_of(size.n, N * CLUSTER_N);
    const int steps = count_of(size.k, K), rank = blockIdx.x % CLUSTER;
    _Pragma("unroll 1") for (int number = block / CLUSTER; number < down * across * size.batch * size.splits; number += kernel.blocks() / CLUSTER) {
      TilePlace tile = place_tile<Kernel::BAND>(number, down, across, size.batch, kernel.is_reversed);
      tile.m = tile.m * CLUSTER_M + rank % CLUSTER_M, tile.n = tile.n * CLUSTER_N + rank % CLUSTER_N;
      const int first = first_step(steps, tile.split, size.splits);
      visit(Work{tile, first, first_step(steps, tile.split + 1, size.splits) - first});
    }
  }

  // Needs nothing from the kernel before, so it runs ahead of the wait for it.
  static TW_INLINE void prepare(const Kernel& kernel) {
    if (threadIdx.x == 0) {
      if constexpr (!Kernel::GATHERS) ptx::prefetch_map(kernel.a_map);
      ptx::prefetch_map(kernel.b_map);
      EACH(s, STAGES) shared().full[s].expect(Kernel::GATHERS ? 129 : 1), shared().empty[s].expect(4 * GROUPS * CLUSTER);
      EACH(t, TEAMS) shared().turn[t].expect(4 * GROUPS);
      ptx::publish_barriers();
    }
    if constexpr (CLUSTER > 1) ptx::sync_cluster();
    else __syncthreads();
  }

  template <class Begin>
  static TW_INLINE void run(const Kernel& kernel, int block, Begin begin) {
    kernel.prefetch_weights(block);
    prepare(kernel);
    begin();
    // Through a shuffle, the compiler knows it to be uniform.
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group == CONSUMERS) {
      ptx::shrink_registers<Kernel::GATHERS ? 104 : CONSUMERS == 2 ? 40 : 32>();
      if constexpr (Kernel::GATHERS) gather(kernel, block);
      else if (threadIdx.x == 128 * CONSUMERS) produce(kernel, block);
    } else {
      ptx::grow_registers<Kernel::REGISTERS>();
      consume(kernel, block, group / GROUPS, group % GROUPS);
    }
  }

  // Each of the SHARERS blocks that want this tile loads its share for all of them.
  template <int ROWS, bool K_MAJOR, int SHARERS>
  static TW_INLINE void fill(T* tile, const ptx::TensorMap& map, int row, int k, int batch, ptx::Barrier& done) {
    const int line = blockIdx.x % SHARERS * ((K_MAJOR ? ROWS : K) / SHARERS);
    if constexpr (K_MAJOR) ptx::copy_box<SHARERS>(tile + line * 64, map, k, row + line, batch, done);
    else EACH(slab, ROWS / 64) ptx::copy_box<SHARERS>(tile + (slab * K + line) * 64, map, row + slab * 64, k + line, batch, done);
  }

  static TW_INLINE void produce(const Kernel& kernel, int block) {
    Shared& own = shared();
    Cursor at;
    for_each_tile(kernel, block, [&](Work tile) {
      _Pragma("unroll 1") for (int step = tile.first; step < tile.first + tile.steps; step++, at.advance()) {
        ptx::Barrier& full = own.full[at.stage];
        own.empty[at.stage].wait(at.parity ^ 1);
        full.arrive_expecting(sizeof(Stage));
        fill<M, Kernel::A_K_MAJOR, CLUSTER_N>(own.stages[at.stage].a, kernel.a_map, tile.m * M, step * K, tile.batch * Kernel::A_BATCHED, full);
        fill<Kernel::B_ROWS, Kernel::B_K_MAJOR, CLUSTER_M>(own.stages[at.stage].b, kernel.b_map, tile.n * N, step * K, tile.batch * Kernel::B_BATCHED, full);
      }
    });
    // The block must outlive the other blocks' arrivals at its barriers.
    for (int s = 0; CLUSTER > 1 && s < STAGES; s++, at.advance()) own.empty[at.stage].wait(at.parity ^ 1);
  }

  // The whole warpgroup loads a left operand that no tensor map describes.
  static TW_INLINE void gather(const Kernel& kernel, int block) {
    Shared& own = shared();
    const Sizes<Index> size = kernel.sizes();
    const int line = threadIdx.x % 128 / 8, unit = threadIdx.x % 8;
    Cursor at;
    for_each_tile(kernel, block, [&](Work tile) {
      _Pragma("unroll 1") for (int step = tile.first; step < tile.first + tile.steps; step++, at.advance()) {
        Stage& stage = own.stages[at.stage];
        ptx::Barrier& full = own.full[at.stage];
        own.empty[at.stage].wait(at.parity ^ 1);
        if (threadIdx.x % 128 == 0) {
          full.arrive_expecting(sizeof stage.b);
          fill<Kernel::B_ROWS, Kernel::B_K_MAJOR, 1>(stage.b, kernel.b_map, tile.n * N, step * K, 0, full);
        }
        const Index run = step * 8 + unit;
        EACH(i, M / 16) {
          const Index row = (Index)tile.m * M + i * 16 + line;
          const bool exists = (row < size.m) & (run * 8 < size.k) & kernel.a_holds(row, run);
          ptx::copy_async(stage.a + (i * 16 + line) * K + (unit ^ line % 8) * 8, kernel.a_run(row, run), exists ? 16 : 0);
        }
        full.arrive_after_copies();
      }
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  static TW_INLINE void consume(const Kernel& kernel, int block, int team, int member) {
    Shared& own = shared();
    const Sizes<Index> size = kernel.sizes();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    const auto release = [&](int stage) {
      if constexpr (CLUSTER > 1) { if (lane < CLUSTER) own.empty[stage].arrive_in(lane); }
      else if (lane == 0) own.empty[stage].arrive();
    };
    Cursor at;
    int visited = 0;
    for_each_tile(kernel, block, [&](Work tile) {
      const int round = visited / TEAMS;
      if (visited++ % TEAMS != team) return at.skip(tile.steps);
      const Index base = (tile.split * size.batch + tile.batch) * size.m, left = (Index)tile.n * N;
      const Index top = base + (Index)tile.m * M + member * SLABS * 64 + warp * 16, end = base + size.m;
      EACH(slab, SLABS) EACH(j, (N + 63) / 64) {
        const Index row = top + slab * 64 + lane / 2, col = left + j * 64 + lane % 2 * 32;
        if (row < end && col < least<Index>(size.n, left + N)) kernel.prefetch(row, col / Kernel::LANES);
      }

      Loads loads;
      if constexpr (LOADS_AHEAD) fetch(kernel, loads, top, end, left, 0);
      float sums[SLABS][N / 8][4] = {};
      if constexpr (TEAMS > 1) own.turn[team].wait((round & 1) ^ (team == 0));
      int previous = 0;
      EACH(slab, SLABS) ptx::pin(sums[slab]);
      _Pragma("unroll 1") for (int step = 0; step < tile.steps; step++, at.advance()) {
        own.full[at.stage].wait(at.parity);
        if constexpr (Kernel::GATHERS) ptx::publish_shared();
        const u64 a = ptx::describe(own.stages[at.stage].a + member * SLABS * 64 * K, SLAB_BYTES);
        const u64 b = ptx::describe(own.stages[at.stage].b, SLAB_BYTES);
        ptx::begin_products();
        EACH(k, K / 16) EACH(slab, SLABS) {
          ptx::Wgmma<T, N>::template add<Kernel::A_K_MAJOR, Kernel::B_K_MAJOR>(
              sums[slab], a + slab * SLAB_BYTES / 16 + k * (Kernel::A_K_MAJOR ? 2 : 128), b + k * (Kernel::B_K_MAJOR ? 2 : 128), true);
        }
        ptx::commit_products();
        ptx::wait_products<1>();
        if (step > 0) release(previous);
        previous = at.stage;
      }
      if constexpr (TEAMS > 1) if (lane == 0) own.turn[(team + 1) % TEAMS].arrive();
      ptx::wait_products<0>();
      EACH(slab, SLABS) ptx::pin(sums[slab]);
      if (tile.steps > 0) release(previous);
      if (tile.m * M < size.m) finish(kernel, loads, sums, own.staging[threadIdx.x / 32], top, end, left, (tile.m * GROUPS + member) * 4 + warp);
    });
  }

  // Where a row's column lies in the staging area: free of bank conflicts going in and coming out.
  static TW_INLINE int staged(int row, int col) {
    const int unit = col / 4;
    return row * CHUNK + (unit ^ unit / 8 ^ row % 4 * 2 ^ (CHUNK == 32 ? row % 2 : 0)) * 4 + col % 4;
  }

  // Part p of a warp's work is slab p % SLABS of chunk p / SLABS.
  static TW_INLINE void fetch(const Kernel& kernel, Loads& loads, Index top, Index end, Index left, int part) {
    const int lane = threadIdx.x % 32;
    loads = {};
    kernel.fetch(loads, top + part % SLABS * 64 + lane / WIDTH, STEP, end, (left + part / SLABS * CHUNK) / LANES + lane % WIDTH);
  }

  static TW_INLINE void finish(const Kernel& kernel, Loads& next, float (&sums)[SLABS][N / 8][4], float* staging, Index top, Index end, Index left, int strip) {
    const int lane = threadIdx.x % 32, row = lane / WIDTH, col = lane % WIDTH * LANES;
    const auto accumulator = [&](int i, float (&values)[LANES]) {
      EACH(part, LANES / 4) {
        Pack<float, 4> pack;
        pack.read(staging + staged(row + i * STEP, col + part * 4));
        EACH(l, 4) values[part * 4 + l] = pack[l];
      }
    };
    _Pragma("unroll 1") for (int chunk = 0; chunk < N / CHUNK; chunk++) {
      const Index group = (left + chunk * CHUNK + col) / LANES;
      float columns[Kernel::SUMS + 1][LANES] = {};
      _Pragma("unroll 1") for (int slab = 0; slab < SLABS; slab++) {
        const int part = chunk * SLABS + slab;
        Loads loads = next;
        if constexpr (!LOADS_AHEAD) fetch(kernel, loads, top, end, left, part);
        else if (part + 1 < N / CHUNK * SLABS) fetch(kernel, next, top, end, left, part + 1);
        __syncwarp();
        // Registers cannot be indexed, so each choice has its own stores.
        EACH(c, N / CHUNK) EACH(s, SLABS) if (c * SLABS + s == part) {
          EACH(j, CHUNK / 8) EACH(half, 2) {
            const float* pair = &sums[s][c * CHUNK / 8 + j][2 * half];
            ptx::store_pair(staging + staged(lane / 4 + 8 * half, 8 * j + lane % 4 * 2), pair[0], pair[1]);
          }
        }
        __syncwarp();
        kernel.finish(loads, top + slab * 64 + row, STEP, end, group, accumulator, columns);
      }
      if constexpr (Kernel::SUMS > 0) {
        _Pragma("unroll") for (int step = WIDTH; step < 32; step *= 2) {
          EACH(s, Kernel::SUMS) EACH(l, LANES) columns[s][l] += __shfl_xor_sync(~0u, columns[s][l], step);
        }
        if (row == 0) kernel.store_sums(strip, group, columns);
      }
    }
  }
};
