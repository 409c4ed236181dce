// Brings tasks' tiles into shared memory, on sm_90a. It is used as the portable feed is. Blocks are
// persistent, and their last warpgroup only loads: a warp for each streamed side, and one that draws the
// next task and loads its own rows. So one task's start and end hide behind another's products.
template <class Kernel>
struct Feed : Walk<Kernel> {
  using Base = Walk<Kernel>;
  using Index = typename Kernel::Index;
  static constexpr int STREAMED = Kernel::STREAMED, STAGES = Kernel::STAGES, SLOTS = Kernel::SLOTS, GROUPS = Kernel::OWN / 64;
  static constexpr bool OWNS_KEYS = Kernel::OWNS_KEYS;
  // No tensor map describes pages, or where a cache's filled part ends.
  static constexpr bool COPIES = Kernel::HAS_PAGE || Kernel::HAS_START;
  // Lanes that copy, or that bring notes, arrive too.
  static constexpr int ARRIVALS = COPIES || OWNS_KEYS ? 33 : 1;
  // The next task is drawn this many steps before the last is asked for: late, so that the blocks end together.
  static constexpr int DRAWS_AHEAD = 3;

  struct Shared {
    typename Base::Own owns[SLOTS];
    typename Base::template Tile<STREAMED, FIRST> firsts[STAGES];
    typename Base::template Tile<STREAMED, SECOND> seconds[STAGES];
    Notes<Kernel> notes[STAGES];
    ptx::Barrier full[2][STAGES], empty[2][STAGES];
    // A task is posted, has its own rows loaded, has its last tiles on their way, and is retired.
    ptx::Barrier posted[2], loaded[2], ending, retired[2];
    typename Base::Place places[2];
    typename Base::List lists[2];
  };
  static_assert(sizeof(Shared) <= Kernel::SHARED_BYTES, "the launch has too little shared memory");
  static TW_INLINE Shared& shared() { return *(Shared*)ptx::dynamic_shared(); }

  // How many tasks the block has done, and where in the ring's two phases this one's steps begin.
  unsigned round, origin;

  TW_INLINE unsigned stage(int step) const { return (origin + step) % STAGES; }
  TW_INLINE unsigned parity(int step) const { return (origin + step) / STAGES % 2; }

  template <class Begin, class Visit>
  static TW_INLINE void serve(const Kernel& kernel, int block, Begin begin, Visit visit) {
    Shared& own = shared();
    if (threadIdx.x == 0) {
      EACH(side, 2) EACH(s, STAGES) own.full[side][s].expect(ARRIVALS), own.empty[side][s].expect((OWNS_KEYS ? 128 : 4) * GROUPS);
      EACH(s, 2) own.posted[s].expect(32), own.loaded[s].expect(1), own.retired[s].expect(128 * GROUPS + 64);
      own.ending.expect(1);
      ptx::publish_barriers();
    }
    if (threadIdx.x == 32) EACH(tensor, 4) ptx::prefetch_map(kernel.map(tensor));
    __syncthreads();
    begin();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 4 * GROUPS;
    if (warp >= 0) {
      if constexpr (Kernel::REGISTERS > 0) ptx::shrink_registers<Kernel::LOADING_REGISTERS>();
      if (warp == 0) each_task(kernel, [](Feed& feed) { feed.template stream<FIRST>(); });
      else if (warp == 1) each_task(kernel, [](Feed& feed) { feed.template stream<SECOND>(); });
      else if (warp == 2) draw_tasks(kernel, block);
      if constexpr (COPIES) ptx::commit_copies(), ptx::wait_copies<0>();
    } else {
      if constexpr (Kernel::REGISTERS > 0) ptx::grow_registers<Kernel::REGISTERS>();
      if (Kernel::TAKES_TURNS && group_row() == 64 * (GROUPS - 1)) pass_turn();
      each_task(kernel, visit);
    }
  }

  static TW_INLINE void arrive_as_warp(ptx::Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
  }

  template <class Visit>
  static TW_INLINE void each_task(const Kernel& kernel, Visit visit) {
    Shared& own = shared();
    _Pragma("unroll 1") for (unsigned round = 0, origin = 0;; round++) {
      own.posted[round % 2].wait(round / 2 % 2);
      // Through shuffles, the compiler knows it to be uniform.
      const auto place = own.places[round % 2];
      const auto same = [](int value) { return __shfl_sync(~0u, value, 0); };
      if (same(place.tile) < 0) return;
      const auto task = Task<Kernel>::at(kernel, {same(place.batch), same(place.head), same(place.tile)});
      Feed feed{Base::of(task, own.lists[round % 2]), round, origin};
      visit(feed);
      origin = (origin + feed.steps) % (2 * STAGES);
      own.retired[round % 2].arrive();
    }
  }

  // Tasks differ in length, so after its first a block draws tickets. Each task is followed by one draw,
  // and the last of those leaves the counter at zero again.
  static TW_INLINE void draw_tasks(const Kernel& kernel, int number) {
    Shared& own = shared();
    const int lane = threadIdx.x % 32, tasks = kernel.blocks();
    _Pragma("unroll 1") for (unsigned round = 0;; round++) {
      own.retired[round % 2].wait(round / 2 % 2 ^ 1);
      const auto place = number < tasks ? Base::place(kernel, number) : typename Base::Place{0, 0, -1};
      if (lane == 0) own.places[round % 2] = place;
      if (number >= tasks) return own.posted[round % 2].arrive();
      const auto task = Task<Kernel>::at(kernel, place);
      Base::make_list(task, own.lists[round % 2]);
      own.posted[round % 2].arrive();
      if constexpr (Kernel::IS_GRADIENT && !OWNS_KEYS) prefetch_results(task);
      if (SLOTS == 1 && round > 0) own.retired[(round - 1) % 2].wait((round - 1) / 2 % 2);
      if (lane == 0) {
        auto& tiles = own.owns[round % SLOTS];
        ptx::Barrier& loaded = own.loaded[round % 2];
        // The last results went through these tiles.
        ptx::publish_shared();
        loaded.arrive_expecting(sizeof tiles.first + Kernel::IS_GRADIENT * sizeof tiles.second);
        request<OWNS_KEYS, FIRST>(tiles.first, task, 0, task.top, loaded);
        if constexpr (Kernel::IS_GRADIENT) request<OWNS_KEYS, SECOND>(tiles.second, task, 0, task.top, loaded);
        own.ending.wait(round % 2);
        number = tasks <= gridDim.x ? tasks : gridDim.x + atomicInc((unsigned*)(kernel.fault + 1), tasks - 1);
      }
      number = __shfl_sync(~0u, number, 0);
    }
  }

  // The query gradients' pass reads these itself.
  static TW_INLINE void prefetch_results(const Task<Kernel>& task) {
    const auto out = task.kernel.out(task.batch, task.head);
    _Pragma("unroll 1") for (Index query = task.top + threadIdx.x % 32; query < least<Index>(task.top + Kernel::OWN, out.count); query += 32) {
      EACH(line, (Kernel::VALUE_WIDTH + 63) / 64) ptx::prefetch_to_l2(out.row(query) + 64 * line);
      ptx::prefetch_to_l2(task.kernel.lse(task.flat_head(0)) + query * (1 + Kernel::HAS_SCORE));
    }
  }

  template <bool OF_KEYS, Side SIDE, class Tile>
  static TW_INLINE void request(Tile& tile, const Task<Kernel>& task, int step, Index row, ptx::Barrier& done) {
    const int head = OF_KEYS ? task.key_head() : task.query_head(step);
    EACH(slab, Tile::SLABS) ptx::copy_box(tile.elements + slab * Tile::SLAB, task.kernel.map(2 * OF_KEYS + SIDE), 64 * slab, row, head, task.batch, done);
  }

  template <Side SIDE>
  TW_INLINE auto& tile(int step) const {
    if constexpr (SIDE == FIRST) return shared().firsts[stage(step)];
    else return shared().seconds[stage(step)];
  }

  template <Side SIDE>
  TW_INLINE void stream() const {
    Shared& own = shared();
    const int lane = threadIdx.x % 32, ending = greatest(this->steps - DRAWS_AHEAD, 0);
    if (SIDE == FIRST && this->steps == 0) arrive_as_warp(own.ending);
    _Pragma("unroll 1") for (int step = 0; step < this->steps; step++) {
      constexpr int TURNS = (STREAMED + 31) / 32;
      const Index row = this->row(step);
      ptx::Barrier& full = own.full[SIDE][stage(step)];
      typename Notes<Kernel>::Note notes[TURNS];
      if constexpr (OWNS_KEYS) EACH(i, TURNS) notes[i] = Notes<Kernel>::read(this->kernel, SIDE, this->flat_head(step), row + 32 * i + lane);
      if (SIDE == FIRST && step == ending) arrive_as_warp(own.ending);
      own.empty[OWNS_KEYS ? SECOND : SIDE][stage(step)].wait(parity(step) ^ 1);
      const bool is_copied = Kernel::HAS_PAGE || (COPIES && row + STREAMED > this->keys);
      if (lane == 0) {
        if constexpr (COPIES) ptx::publish_shared();
        full.arrive_expecting(is_copied ? 0 : sizeof tile<SIDE>(step));
        if constexpr (!Kernel::HAS_PAGE) if (!is_copied) request<!OWNS_KEYS, SIDE>(tile<SIDE>(step), *this, step, row, full);
      }
      if constexpr (COPIES) {
        if (is_copied) tile<SIDE>(step).template fill<32, 4>(this->template rows<true, SIDE>(step), row);
        full.arrive_after_copies();
      } else if constexpr (OWNS_KEYS) {
        EACH(i, TURNS) if (32 * i + lane < STREAMED) own.notes[stage(step)].put(SIDE, 32 * i + lane, notes[i]);
        full.arrive();
      }
    }
  }

  TW_INLINE auto& own() const {
    shared().loaded[round % 2].wait(round / 2 % 2);
    return shared().owns[round % SLOTS];
  }

  template <Side SIDE>
  TW_INLINE auto& streamed(int step) const {
    shared().full[SIDE][stage(step)].wait(parity(step));
    if constexpr (COPIES) ptx::publish_shared();
    return tile<SIDE>(step);
  }

  TW_INLINE const Notes<Kernel>& notes(int step) const { return shared().notes[stage(step)]; }

  // Each thread has read notes of its own, so it arrives itself, once for both sides.
  TW_INLINE void release(Side side, int step) const {
    if constexpr (!OWNS_KEYS) arrive_as_warp(shared().empty[side][stage(step)]);
    else if (side == SECOND) shared().empty[side][stage(step)].arrive();
  }

  // Keeps the work on `values` ahead of the next wait for products, behind which it then hides. ptxas moves
  // such a wait to the top of its basic block, so this ends the block, with a wait that is already over.
  template <class Values>
  TW_INLINE void settle(Values& values) const { ptx::pin(values), own(); }

  // Warpgroups may start their steps' products in turn, so that one's hide another's exponentials.
  static TW_INLINE void take_turn() { if constexpr (Kernel::TAKES_TURNS) ptx::await_pair(8 + group_row() / 64); }
  static TW_INLINE void pass_turn() { if constexpr (Kernel::TAKES_TURNS) ptx::signal_pair(8 + (group_row() / 64 + 1) % GROUPS); }
};
