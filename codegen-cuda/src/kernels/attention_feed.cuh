// Brings a task's tiles into shared memory, on the portable tier. A block does one task, and all its
// threads copy. Those who use a feed ask for the `own` tiles once. Then, in each step, they ask for a
// side's `streamed` tile and later `release` it: the first side's first.
template <class Kernel>
struct Feed : Walk<Kernel> {
  using Base = Walk<Kernel>;
  using Note = typename Notes<Kernel>::Note;
  static constexpr int STREAMED = Kernel::STREAMED, STAGES = Kernel::STAGES, AHEAD = STAGES - 1, THREADS = 2 * Kernel::OWN;
  static constexpr bool OWNS_KEYS = Kernel::OWNS_KEYS;
  static_assert(THREADS == 128 && 2 * STREAMED <= THREADS, "one warpgroup, in which a query's notes have two threads");

  struct Shared {
    typename Base::Own own;
    typename Base::template Tile<STREAMED, FIRST> firsts[STAGES];
    typename Base::template Tile<STREAMED, SECOND> seconds[STAGES];
    Notes<Kernel> notes[STAGES];
    typename Base::List list;
  };
  static_assert(sizeof(Shared) <= Kernel::SHARED_BYTES, "the launch has too little shared memory");
  static TW_INLINE Shared& shared() { return *(Shared*)ptx::dynamic_shared(); }

  // On its way to shared memory, for the step that was fetched last.
  Note pending = {};

  template <class Begin, class Visit>
  static TW_INLINE void serve(const Kernel& kernel, int block, Begin begin, Visit visit) {
    begin();
    const auto task = Task<Kernel>::at(kernel, Base::place(kernel, block));
    shared().own.first.template fill<THREADS>(task.template rows<OWNS_KEYS, FIRST>(0), task.top);
    if constexpr (Kernel::IS_GRADIENT) shared().own.second.template fill<THREADS>(task.template rows<OWNS_KEYS, SECOND>(0), task.top);
    ptx::commit_copies();
    if constexpr (Kernel::HAS_TILES) {
      if (threadIdx.x < 32) Base::make_list(task, shared().list);
      __syncthreads();
    }
    Feed feed{Base::of(task, shared().list)};
    EACH(step, AHEAD) feed.fetch(step), feed.keep(step);
    visit(feed);
  }

  TW_INLINE void fetch(int step) {
    if (step < this->steps) {
      const auto row = this->row(step);
      shared().firsts[step % STAGES].template fill<THREADS>(this->template rows<!OWNS_KEYS, FIRST>(step), row);
      shared().seconds[step % STAGES].template fill<THREADS>(this->template rows<!OWNS_KEYS, SECOND>(step), row);
      if constexpr (OWNS_KEYS) pending = Notes<Kernel>::read(this->kernel, side(), this->flat_head(step), row + threadIdx.x % STREAMED);
    }
    ptx::commit_copies();
  }

  static TW_INLINE Side side() { return threadIdx.x < STREAMED ? FIRST : SECOND; }

  TW_INLINE void keep(int step) {
    if (OWNS_KEYS && threadIdx.x < 2 * STREAMED && step < this->steps) shared().notes[step % STAGES].put(side(), threadIdx.x % STREAMED, pending);
  }

  TW_INLINE auto& own() {
    ptx::wait_copies<AHEAD>();
    __syncthreads();
    return shared().own;
  }

  template <Side SIDE>
  TW_INLINE auto& streamed(int step) {
    if constexpr (SIDE == SECOND) return shared().seconds[step % STAGES];
    else {
      ptx::wait_copies<AHEAD - 1>();
      __syncthreads();
      fetch(step + AHEAD);
      return shared().firsts[step % STAGES];
    }
  }

  TW_INLINE const Notes<Kernel>& notes(int step) const { return shared().notes[step % STAGES]; }
  TW_INLINE void release(Side side, int step) { if (side == SECOND) keep(step + AHEAD); }
  template <class Values> TW_INLINE void settle(Values&) {}
  TW_INLINE void take_turn() {}
  TW_INLINE void pass_turn() {}
};
