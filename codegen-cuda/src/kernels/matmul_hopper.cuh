// A product, or one of the addends that follow it along k. A gathered or unpacked operand has no map.
struct Term {
  const ptx::TensorMap *a, *b;
  bool a_k_major, b_k_major;
  int steps;
};

// The sm_90a matrix product. Blocks are persistent. One thread feeds a ring of tiles through the
// tensor memory accelerator, and teams of warpgroups multiply them. Two teams take turns, so that
// one's epilogue hides behind the other's products. A cluster's blocks share one operand's loads.
// The second of a pair takes the second half of a tile's N columns.
//
// Exact f32 is three tf32 products of operands that are split into a high and a low part.
template <class Kernel>
struct HopperMatmul {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int M = Kernel::TILE_M, N = Kernel::TILE_N, K = 128 / sizeof(T), STAGES = Kernel::STAGES;
  static constexpr int TEAMS = Kernel::TEAMS, GROUPS = Kernel::TEAM_GROUPS, SLABS = M / 64 / GROUPS;
  static constexpr int CLUSTER_M = Kernel::CLUSTER_M, CLUSTER_N = Kernel::CLUSTER_N, CLUSTER = CLUSTER_M * CLUSTER_N;
  static constexpr int CONSUMERS = TEAMS * GROUPS, SLAB_BYTES = 64 * K * sizeof(T);
  static constexpr int COLS = N / Kernel::ACCUMULATORS, B_ROWS = Kernel::B_ROWS / Kernel::ACCUMULATORS;
  static constexpr bool ARRANGES = Kernel::A_IS_ARRANGED || Kernel::B_IS_ARRANGED, IS_SPLIT = Kernel::PARTS > 1;
  static constexpr bool ALL_PRODUCE = Kernel::GATHERS || Kernel::UNPACKS || ARRANGES;
  using Epilogue = typename Kernel::Epilogue;

  struct Stage { T a[Kernel::PARTS * M * K], b[Kernel::PARTS * Kernel::B_ROWS * K]; };
  struct Shared {
    Stage stages[STAGES];
    typename Epilogue::Staging staging[4 * CONSUMERS];
    ptx::Barrier full[STAGES], empty[STAGES], turn[TEAMS], landed[STAGES];
  };
  static TW_INLINE Shared& shared() { return *(Shared*)ptx::dynamic_shared(); }

  struct Cursor {
    int stage = 0, parity = 0;
    TW_INLINE void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
    TW_INLINE void skip(int steps) { parity ^= (stage + steps) / STAGES & 1, stage = (stage + steps) % STAGES; }
  };

  // Its steps are counted through all the terms.
  struct Work : TilePlace { Reading<Kernel, K> reading; int first, steps; };

  static TW_INLINE int down(const Kernel& kernel) { return count_of(kernel.sizes().m, M * CLUSTER_M); }
  static TW_INLINE int across(const Kernel& kernel) { return count_of(kernel.sizes().n, COLS * CLUSTER_N); }

  // This block's tile among those of a cluster.
  static TW_INLINE Work numbered(const Kernel& kernel, int number) {
    const Sizes<Index> size = kernel.sizes();
    const int rank = blockIdx.x % CLUSTER;
    int steps = 0;
    EACH(t, Kernel::TERMS) steps += kernel.term(t).steps;
    TilePlace tile = place_tile<Kernel::BAND>(number, down(kernel), across(kernel), size.batch, kernel.is_reversed);
    tile.m = tile.m * CLUSTER_M + rank % CLUSTER_M, tile.n = tile.n * CLUSTER_N + rank % CLUSTER_N;
    const auto reading = Reading<Kernel, K>::of(kernel, tile.batch, steps);
    const int first = first_step(reading.steps, tile.split, size.splits);
    return {tile, reading, first, first_step(reading.steps, tile.split + 1, size.splits) - first};
  }

  // Calls `visit` with each of this block's tiles, of which it has at least one.
  template <class Visit>
  static TW_INLINE void for_each_tile(const Kernel& kernel, int block, Visit visit) {
    const int count = down(kernel) * across(kernel) * kernel.sizes().batch * kernel.sizes().splits;
    _Pragma("unroll 1") for (int number = block / CLUSTER; number < count; number += kernel.blocks() / CLUSTER) visit(numbered(kernel, number));
  }

  // With KEEPS_B, each stage always has the same step of k. It then still holds the right operand
  // from its last turn, if the tiles since have had the same columns.
  struct Kept {
    int n = -1, batch = 0, steps = 0;
    TW_INLINE bool needs_b(Work tile) {
      if (tile.n != n || tile.batch != batch) n = tile.n, batch = tile.batch, steps = 0;
      return !Kernel::KEEPS_B || ++steps <= STAGES;
    }
  };

  // Needs nothing from the kernel before, so it runs ahead of the wait for it.
  static TW_INLINE void prepare(const Kernel& kernel) {
    if (threadIdx.x == 0) {
      EACH(t, Kernel::TERMS) {
        if constexpr (!Kernel::GATHERS) ptx::prefetch_map(*kernel.term(t).a);
        if constexpr (!Kernel::UNPACKS) ptx::prefetch_map(*kernel.term(t).b);
      }
      if constexpr (Kernel::ACCUMULATORS > 1) ptx::prefetch_map(kernel.paired_map);
      EACH(s, STAGES) shared().full[s].expect(ARRANGES ? 128 : ALL_PRODUCE ? 129 : 1), shared().empty[s].expect(4 * GROUPS * CLUSTER);
      if constexpr (ARRANGES) EACH(s, STAGES) shared().landed[s].expect(1);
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
    const int primed = Kernel::PRIMES && threadIdx.x == 128 * CONSUMERS ? prime(kernel, block) : 0;
    begin();
    // Through a shuffle, the compiler knows it to be uniform.
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group == CONSUMERS) {
      ptx::shrink_registers<ALL_PRODUCE ? 104 : CONSUMERS == 2 ? 40 : 32>();
      if constexpr (ARRANGES) load_floats(kernel, block);
      else if constexpr (Kernel::GATHERS) gather(kernel, block);
      else if constexpr (Kernel::UNPACKS) unpack(kernel, block);
      else if (threadIdx.x == 128 * CONSUMERS) produce(kernel, block, primed);
    } else {
      ptx::grow_registers<Kernel::REGISTERS>();
      consume(kernel, block, group / GROUPS, group % GROUPS);
    }
  }

  // Each of the SHARERS blocks that want this tile loads its share for all of them.
  template <int ROWS, int SHARERS>
  static TW_INLINE void fill(T* tile, const ptx::TensorMap& map, bool is_k_major, int row, int k, int batch, ptx::Barrier& done) {
    const int line = blockIdx.x % SHARERS * ((is_k_major ? ROWS : K) / SHARERS);
    if (is_k_major) ptx::copy_box<SHARERS>(tile + line * K, map, k, row + line, batch, done);
    else EACH(slab, ROWS / 64) ptx::copy_box<SHARERS>(tile + (slab * K + line) * 64, map, row + slab * 64, k + line, batch, done);
  }

  static TW_INLINE void fill_b(const Kernel& kernel, const Term& term, Work tile, int step, int stage) {
    T* const b = shared().stages[stage].b;
    ptx::Barrier& full = shared().full[stage];
    const auto from = tile.reading.at(kernel, step);
    fill<B_ROWS, CLUSTER_M>(b, *term.b, term.b_k_major, tile.n * COLS, from.k, from.b * Kernel::B_BATCHED, full);
    if constexpr (Kernel::ACCUMULATORS > 1) fill<B_ROWS, CLUSTER_M>(b + B_ROWS * K, kernel.paired_map, term.b_k_major, tile.n * COLS, step * K, 0, full);
  }

  // Weights do not come from the kernel before, so the first steps' can load while that ends. Gives their number.
  static TW_INLINE int prime(const Kernel& kernel, int block) {
    const Work tile = numbered(kernel, block);
    const int steps = least(tile.steps, STAGES);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      shared().full[step].arrive_expecting(sizeof(Stage));
      fill_b(kernel, kernel.term(0), tile, tile.first + step, step);
    }
    return steps;
  }

  static TW_INLINE void produce(const Kernel& kernel, int block, int primed) {
    Shared& own = shared();
    Cursor at;
    Kept kept;
    for_each_tile(kernel, block, [&](Work tile) {
      EACH(t, Kernel::TERMS) {
        const Term term = kernel.term(t);
        const int end = Kernel::TERMS > 1 ? term.steps : tile.first + tile.steps;
        _Pragma("unroll 1") for (int step = tile.first; step < end; step++, at.advance()) {
          ptx::Barrier& full = own.full[at.stage];
          own.empty[at.stage].wait(at.parity ^ 1);
          const bool needs_b = kept.needs_b(tile), is_primed = Kernel::PRIMES && primed > 0;
          primed -= is_primed;
          if (!is_primed) full.arrive_expecting(needs_b ? sizeof(Stage) : sizeof(Stage::a));
          const auto from = tile.reading.at(kernel, step);
          fill<M, CLUSTER_N>(own.stages[at.stage].a, *term.a, term.a_k_major, tile.m * M, from.k, from.a * Kernel::A_BATCHED, full);
          if (needs_b && !is_primed) fill_b(kernel, term, tile, step, at.stage);
        }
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
    Kept kept;
    for_each_tile(kernel, block, [&](Work tile) {
      _Pragma("unroll 1") for (int step = tile.first; step < tile.first + tile.steps; step++, at.advance()) {
        Stage& stage = own.stages[at.stage];
        ptx::Barrier& full = own.full[at.stage];
        own.empty[at.stage].wait(at.parity ^ 1);
        if (threadIdx.x % 128 == 0) {
          const bool needs_b = kept.needs_b(tile);
          full.arrive_expecting(needs_b ? sizeof stage.b : 0);
          if (needs_b) fill<B_ROWS, 1>(stage.b, kernel.b_map0, Kernel::B_K_MAJOR, tile.n * N, step * K, tile.batch * Kernel::B_BATCHED, full);
        }
        EACH(i, M / 16) {
          constexpr bool K_MAJOR = Kernel::A_K_MAJOR;
          const Index row = (K_MAJOR ? (Index)tile.m * M + i * 16 : (Index)step * K + i % 4 * 16) + line;
          const Index run = (K_MAJOR ? step * 8 : tile.m * (M / 8) + i / 4 * 8) + unit;
          const bool exists = (row < (K_MAJOR ? size.m : size.k)) & (run * 8 < (K_MAJOR ? size.k : size.m)) & kernel.a_holds(tile.batch, row, run);
          ptx::copy_async(stage.a + (i * 16 + line) * K + (unit ^ line % 8) * 8, kernel.a_run(tile.batch, row, run), exists ? 16 : 0);
        }
        full.arrive_after_copies();
      }
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  // The whole warpgroup arranges f32 operands, each LAG steps after it has asked for them.
  static TW_INLINE void load_floats(const Kernel& kernel, int block) {
    using A = FloatTile<M, Kernel::A_K_MAJOR>;
    using B = FloatTile<N, Kernel::B_K_MAJOR>;
    // Consumers release a stage only once they have begun on the next.
    constexpr int LAG = STAGES - 1 < Kernel::LAG ? STAGES - 1 : Kernel::LAG;
    Shared& own = shared();
    Cursor at, behind;
    int pending = 0;
    const auto arrange = [&] {
      Stage& stage = own.stages[behind.stage];
      own.landed[behind.stage].wait(behind.parity);
      __syncwarp();
      if constexpr (Kernel::A_IS_ARRANGED) A::template arrange<IS_SPLIT || Kernel::GATHERS, IS_SPLIT>(stage.a);
      if constexpr (Kernel::B_IS_ARRANGED) B::template arrange<IS_SPLIT, IS_SPLIT>(stage.b);
      own.full[behind.stage].arrive();
      behind.advance(), pending--;
    };
    for_each_tile(kernel, block, [&](Work tile) {
      _Pragma("unroll 1") for (int step = tile.first; step < tile.first + tile.steps; step++, at.advance()) {
        // This comes first, so that consumers have their next stage before they must release one.
        if (pending++ == LAG) {
          if constexpr (Kernel::GATHERS) ptx::wait_copies<LAG - 1>();
          arrange();
        }
        Stage& stage = own.stages[at.stage];
        own.empty[at.stage].wait(at.parity ^ 1);
        if (threadIdx.x % 128 == 0) {
          ptx::Barrier& landed = own.landed[at.stage];
          landed.arrive_expecting((Kernel::GATHERS ? N : M + N) * K * sizeof(T));
          const auto from = tile.reading.at(kernel, step);
          if constexpr (!Kernel::GATHERS) A::fill(stage.a, kernel.a_map0, tile.m * M, from.k, from.a * Kernel::A_BATCHED, landed);
          B::fill(stage.b, kernel.b_map0, tile.n * N, from.k, from.b * Kernel::B_BATCHED, landed);
        }
        if constexpr (Kernel::GATHERS) A::gather(kernel, stage.a, tile.batch, (Index)tile.m * M, (Index)step * K), ptx::commit_copies();
      }
    });
    ptx::wait_copies<0>();
    _Pragma("unroll 1") while (pending > 0) arrange();
  }

  // The whole warpgroup computes the right operand, from loads that it began a step before.
  static TW_INLINE void unpack(const Kernel& kernel, int block) {
    constexpr bool K_MAJOR = Kernel::B_K_MAJOR;
    constexpr int AHEAD = Kernel::STEPS_AHEAD, WIDTH = (K_MAJOR ? K : B_ROWS) / RUN, STEP = 128 / WIDTH, ITEMS = B_ROWS * K / RUN / 128;
    Shared& own = shared();
    const int line = threadIdx.x % 128 / WIDTH, run = threadIdx.x % WIDTH;
    Cursor at;
    for_each_tile(kernel, block, [&](Work tile) {
      const Index lines = tile.reading.end_line(kernel);
      const auto first = [&](int step) { return tile.reading.first_line(kernel) + (K_MAJOR ? (Index)tile.n * N : (Index)step * K) + line; };
      const auto group = [&](int step) { return (K_MAJOR ? (Index)step * K : (Index)tile.n * N) / RUN + run; };
      const int end = tile.first + tile.steps;
      const auto prefetch = [&](int step) {
        if (step < end) kernel.template prefetch_codes<ITEMS>(first(step), STEP, lines, group(step));
      };
      typename Kernel::template Codes<ITEMS> next;
      kernel.fetch_codes(next, first(tile.first), STEP, lines, group(tile.first));
      _Pragma("unroll 1") for (int ahead = 1; ahead < AHEAD; ahead++) prefetch(tile.first + ahead);
      _Pragma("unroll 1") for (int step = tile.first; step < end; step++, at.advance()) {
        // A thread waits for all its loads at once, so only L2 can be further than one step ahead.
        auto codes = next;
        kernel.fetch_codes(next, first(step + 1), STEP, lines, group(step + 1));
        prefetch(step + AHEAD);
        Stage& stage = own.stages[at.stage];
        ptx::Barrier& full = own.full[at.stage];
        own.empty[at.stage].wait(at.parity ^ 1);
        if (threadIdx.x % 128 == 0) {
          full.arrive_expecting(sizeof stage.a);
          fill<M, 1>(stage.a, kernel.a_map0, Kernel::A_K_MAJOR, tile.m * M, step * K, tile.batch * Kernel::A_BATCHED, full);
        }
        kernel.unpack(codes, first(step), STEP, lines, group(step), [&](int i, Pack<T, RUN> pack) {
          const int row = line + i * STEP;
          EACH(half, 2) {
            const unsigned* words = pack.words + 4 * half;
            *(uint4*)(stage.b + (run / 4 * K + row) * 64 + (run % 4 * 2 + half ^ row % 8) * 8) = make_uint4(words[0], words[1], words[2], words[3]);
          }
        });
        full.arrive();
      }
    });
  }

  static TW_INLINE void release(int stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (CLUSTER > 1) { if (lane < CLUSTER) shared().empty[stage].arrive_in(lane); }
    else if (lane == 0) shared().empty[stage].arrive();
  }

  // Leaves the last step under way, and its stage in `previous`.
  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static TW_INLINE void multiply(float (&sums)[SLABS][N / 8][4], int member, int steps, Cursor& at, int& previous) {
    Shared& own = shared();
    EACH(slab, SLABS) ptx::pin(sums[slab]);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++, at.advance()) {
      own.full[at.stage].wait(at.parity);
      // In the producer, this fence would wait for the loads that it has begun.
      if constexpr (ALL_PRODUCE) ptx::publish_shared();
      const u64 a = ptx::describe(own.stages[at.stage].a + member * SLABS * 64 * K, SLAB_BYTES);
      const u64 b = ptx::describe(own.stages[at.stage].b, SLAB_BYTES);
      ptx::begin_products();
      EACH(k, 4) EACH(slab, SLABS) {
        ptx::Wgmma<T, N>::template add<A_K_MAJOR, B_K_MAJOR>(
            sums[slab], a + slab * SLAB_BYTES / 16 + k * (A_K_MAJOR ? 2 : 128), b + k * (B_K_MAJOR ? 2 : 128), true);
      }
      ptx::commit_products();
      ptx::wait_products<1>();
      if (previous >= 0) release(previous);
      previous = at.stage;
    }
  }

  // Tensor cores round their sums towards zero. So the high parts' products are summed there for one
  // step only, and then added to `sums` as f32 is. The corrections are too small for that to matter.
  static TW_INLINE void multiply_split(float (&sums)[N / 8][4], int member, int steps, Cursor& at, int& previous) {
    using Wgmma = ptx::Wgmma<T, N>;
    Shared& own = shared();
    float leading[N / 8][4] = {}, correction[N / 8][4] = {};
    ptx::pin(correction);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++, at.advance()) {
      own.full[at.stage].wait(at.parity);
      ptx::publish_shared();
      const u64 a = ptx::describe(own.stages[at.stage].a + member * 64 * K, SLAB_BYTES), low_a = a + M * 8;
      const u64 b = ptx::describe(own.stages[at.stage].b, SLAB_BYTES), low_b = b + N * 8;
      ptx::pin(leading);
      ptx::begin_products();
      EACH(k, 4) Wgmma::template add<true, true>(leading, a + 2 * k, b + 2 * k, k > 0);
      ptx::commit_products();
      EACH(k, 4) {
        Wgmma::template add<true, true>(correction, low_a + 2 * k, b + 2 * k, true);
        Wgmma::template add<true, true>(correction, a + 2 * k, low_b + 2 * k, true);
      }
      ptx::commit_products();
      ptx::wait_products<1>();
      ptx::pin(leading);
      if (previous >= 0) release(previous);
      previous = at.stage;
      EACH(j, N / 8) EACH(r, 4) sums[j][r] += leading[j][r];
    }
    ptx::wait_products<0>();
    ptx::pin(correction);
    // An infinite operand makes the correction NaN, and then the high parts have the answer.
    EACH(j, N / 8) EACH(r, 4) sums[j][r] += fabsf(correction[j][r]) <= 3.4028235e38f ? correction[j][r] : 0.f;
  }

  static TW_INLINE void consume(const Kernel& kernel, int block, int team, int member) {
    Shared& own = shared();
    const Sizes<Index> size = kernel.sizes();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    Cursor at;
    int visited = 0;
    Epilogue epilogue(kernel);
    for_each_tile(kernel, block, [&](Work tile) {
      // Through a shuffle, the compiler knows it to be uniform.
      if constexpr (Kernel::GROUPED) tile.steps = __shfl_sync(~0u, tile.steps, 0);
      const int round = visited / TEAMS;
      if (visited++ % TEAMS != team) return at.skip(tile.steps);
      const Patch<Index> patch = {tile.split * size.batch + tile.batch, (Index)tile.m * M + member * SLABS * 64 + warp * 16, (Index)tile.n * COLS};
      epilogue.prepare(kernel, patch);
      float sums[SLABS][N / 8][4] = {};
      if constexpr (TEAMS > 1) own.turn[team].wait((round & 1) ^ (team == 0));
      int previous = -1;
      // Terms that lie alike share one loop.
      EACH(t, Kernel::ARE_TERMS_ALIKE ? 1 : Kernel::TERMS) {
        const Term term = kernel.term(t);
        const int steps = Kernel::ARE_TERMS_ALIKE ? tile.steps : term.steps;
        if (t > 0) ptx::wait_products<0>();
        if constexpr (IS_SPLIT) multiply_split(sums[0], member, steps, at, previous);
        else if constexpr (is_same<T, float>) multiply<true, true>(sums, member, steps, at, previous);
        else if (term.a_k_major && term.b_k_major) multiply<true, true>(sums, member, steps, at, previous);
        else if (term.a_k_major) multiply<true, false>(sums, member, steps, at, previous);
        else if (term.b_k_major) multiply<false, true>(sums, member, steps, at, previous);
        else multiply<false, false>(sums, member, steps, at, previous);
      }
      if constexpr (TEAMS > 1) if (lane == 0) own.turn[(team + 1) % TEAMS].arrive();
      ptx::wait_products<0>();
      EACH(slab, SLABS) ptx::pin(sums[slab]);
      if (tile.steps > 0) release(previous);
      if (tile.m * M < size.m) epilogue.finish(kernel, patch, sums, own.staging[threadIdx.x / 32]);
    });
    epilogue.drain();
  }
};
