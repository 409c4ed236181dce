// Searches, thresholds and tallies. A kernel has rows() rows of length() elements in operand0(), and of
// count() in result(). Atomic operations are on integers, so their order changes nothing.

// Each thread finds the place of one key of operand1().
template <class Kernel>
TW_INLINE void search(const Kernel& kernel, int block) {
  using Index = typename Kernel::Index;
  const Index at = (Index)block * 256 + threadIdx.x;
  if (at >= kernel.rows() * kernel.count()) return;
  const auto sorted = kernel.operand0() + quotient<Index>(at, kernel.count()) * kernel.length();
  const auto rank = rank_of(kernel.operand1()[at]);
  int low = 0, high = kernel.length();
  while (low < high) {
    const int middle = low + (high - low) / 2;
    const auto other = rank_of(sorted[middle]);
    if (Kernel::RIGHT ? other <= rank : other < rank) low = middle + 1;
    else high = middle;
  }
  kernel.result()[at] = low;
}

template <class Kernel>
TW_INLINE void clear_tallies(const Kernel& kernel, int block) {
  const auto at = (typename Kernel::Index)block * 256 + threadIdx.x;
  if (at < kernel.rows() * kernel.count()) kernel.result()[at] = 0;
}

// A block takes CHUNK indices of a row. With IN_SHARED it first gathers their tallies there, and with
// IS_WHOLE those are the row's.
template <class Kernel>
TW_INLINE void tally(const Kernel& kernel, int block) {
  const int chunks = Kernel::IS_WHOLE ? 1 : count_of<int>(kernel.length(), Kernel::CHUNK), row = quotient(block, chunks);
  const int first = (block - row * chunks) * Kernel::CHUNK, end = least<int>(first + Kernel::CHUNK, kernel.length());
  const auto join = [](int* tally, int value) { Kernel::COUNTS ? atomicAdd(tally, value) : atomicMax(tally, value); };
  int* const result = kernel.result() + (i64)row * kernel.count();
  int* const tallies = Kernel::IN_SHARED ? (int*)ptx::dynamic_shared() : result;
  if constexpr (Kernel::IN_SHARED) {
    for (int slot = threadIdx.x; slot < kernel.count(); slot += 256) tallies[slot] = 0;
    __syncthreads();
  }
  u64 slots[Kernel::CHUNK / 256];
  const auto position = [&](int i) { return first + i * 256 + (int)threadIdx.x; };
  EACH(i, Kernel::CHUNK / 256) slots[i] = position(i) < end ? kernel.operand0()[(i64)row * kernel.length() + position(i)] : -1;
  EACH(i, Kernel::CHUNK / 256) if (slots[i] < (u64)kernel.count()) join(tallies + slots[i], Kernel::COUNTS ? 1 : position(i) + 1);
  if constexpr (Kernel::IN_SHARED) {
    __syncthreads();
    for (int slot = threadIdx.x; slot < kernel.count(); slot += 256) {
      if constexpr (Kernel::IS_WHOLE) result[slot] = tallies[slot];
      else if (tallies[slot] > 0) join(result + slot, tallies[slot]);
    }
  }
}

// The search for a row's threshold, which settles a byte of its rank in each of four rounds: it sums the
// weights of the keys that match so far by their next byte, and finds where those reach what is left.
template <class Kernel>
struct Threshold {
  // A weight of one is 2^(2 * LIMB). Shared memory adds only 32 bits at once, so it goes there in two
  // limbs. Many keys have the same first byte, so each sum has COPIES, for different lanes.
  static constexpr int LIMB = 18, COPIES = 8;
  struct Progress { u64 found, left; };
  struct Shared {
    u64 each_warp[8];
    Progress next;
    unsigned limbs[2][256][COPIES];
  };
  const Kernel& kernel;
  const int row;
  Shared& shared = *(Shared*)ptx::dynamic_shared();
  Progress progress = {0, 0};

  TW_INLINE Threshold(const Kernel& kernel, int row) : kernel(kernel), row(row) {}

  // The weight of the keys from `first` to `end` whose next byte is the thread's number.
  TW_INLINE u64 weigh(int round, int first, int end) {
    constexpr int IN_FLIGHT = 8;
    EACH(limb, 2) EACH(copy, COPIES) shared.limbs[limb][threadIdx.x][(copy + threadIdx.x / 4) % COPIES] = 0;
    __syncthreads();
    const float* keys = kernel.operand0() + (i64)row * kernel.length();
    for (int at = first + threadIdx.x; at < end; at += 256 * IN_FLIGHT) {
      float own[IN_FLIGHT];
      EACH(i, IN_FLIGHT) own[i] = load(keys + at + i * 256, at + i * 256 < end);
      EACH(i, IN_FLIGHT) {
        const unsigned bytes = ~rank_of(own[i]) >> (24 - 8 * round);
        if (at + i * 256 >= end || bytes >> 8 != (unsigned)progress.found) continue;
        const float scaled = Kernel::BY_MASS ? exponential(own[i] < 0 ? own[i] : 0) * (1 << LIMB) : 0;
        const unsigned high = scaled, low = Kernel::BY_MASS ? (unsigned)((scaled - high) * (1 << LIMB) + 0.5f) : 1;
        if (low > 0) atomicAdd(&shared.limbs[0][bytes & 255][threadIdx.x % COPIES], low);
        if (high > 0) atomicAdd(&shared.limbs[1][bytes & 255][threadIdx.x % COPIES], high);
      }
    }
    __syncthreads();
    u64 weight = 0;
    EACH(limb, 2) EACH(copy, COPIES) weight += (u64)shared.limbs[limb][threadIdx.x][(copy + threadIdx.x / 4) % COPIES] << limb * LIMB;
    return weight;
  }

  // Settles a byte, given the row's whole weight for the thread's number.
  TW_INLINE void settle(int round, u64 weight) {
    const u64 before = sum_before(weight, shared.each_warp);
    if (round == 0) {
      u64 whole = 0;
      EACH(warp, 8) whole += shared.each_warp[warp];
      const double wanted = kernel.operand1()[row] * (Kernel::BY_MASS ? (double)whole : 1.0);
      const u64 floor = wanted > 0 && wanted < whole ? (u64)wanted : 0;
      progress.left = wanted <= 0 ? 1 : wanted < whole ? floor + (floor < wanted) : whole;
    }
    if (threadIdx.x == 0) shared.next = {0, 0};
    __syncthreads();
    if (before < progress.left && progress.left <= before + weight) shared.next = {progress.found << 8 | threadIdx.x, progress.left - before};
    __syncthreads();
    progress = shared.next;
  }

  TW_INLINE void finish() {
    if (threadIdx.x == 0) kernel.result()[row] = float_of_rank(~(unsigned)progress.found);
  }
};

template <class Kernel>
TW_INLINE void threshold_in_block(const Kernel& kernel, int row) {
  Threshold<Kernel> search(kernel, row);
  _Pragma("unroll 1") for (int round = 0; round < 4; round++) search.settle(round, search.weigh(round, 0, kernel.length()));
  search.finish();
}

// A block settles the byte that the round before weighed, and weighs a CHUNK for the next. ROUND 4 has one
// block for a row. A round leaves each chunk's weights and then the row's progress in scratch space.
template <class Kernel>
TW_INLINE void threshold_round(const Kernel& kernel, int block) {
  constexpr int ROUND = Kernel::ROUND;
  const int chunks = kernel.chunks(), row = ROUND == 4 ? block : quotient(block, chunks), chunk = ROUND == 4 ? 0 : block - row * chunks;
  const auto record = [&](int round) { return (u64*)kernel.scratch() + ((i64)row * 2 + round % 2) * (chunks * 256 + 2); };
  Threshold<Kernel> search(kernel, row);
  if constexpr (ROUND > 0) {
    const u64* last = record(ROUND - 1);
    search.progress = {last[chunks * 256], last[chunks * 256 + 1]};
    u64 weight = 0;
    _Pragma("unroll 16") for (int other = 0; other < chunks; other++) weight += last[other * 256 + threadIdx.x];
    search.settle(ROUND - 1, weight);
  }
  if constexpr (ROUND == 4) search.finish();
  else {
    const int first = chunk * Kernel::CHUNK;
    record(ROUND)[chunk * 256 + threadIdx.x] = search.weigh(ROUND, first, least<int>(first + Kernel::CHUNK, kernel.length()));
    if (chunk == 0 && threadIdx.x < 2) record(ROUND)[chunks * 256 + threadIdx.x] = threadIdx.x ? search.progress.left : search.progress.found;
  }
}
