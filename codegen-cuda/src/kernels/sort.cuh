// Stable sorts and selections. A kernel has rows() rows of length() keys in operand0(), and wants the
// positions of the first count() of each in result(). Keys become unsigned Ranks, of which BITS bits
// count, and the smallest rank comes first. A block has 256 threads.

TW_INLINE unsigned rank_of(float key) {
  const unsigned bits = __float_as_uint(key);
  return bits << 1 > 0xFF000000 ? ~0u : bits > 0x80000000 ? ~bits : bits | 0x80000000;
}
TW_INLINE unsigned rank_of(int key) { return key ^ 0x80000000; }
TW_INLINE u64 rank_of(i64 key) { return key ^ 1ull << 63; }

// The key that has this rank.
TW_INLINE float float_of_rank(unsigned rank) { return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFF : ~rank); }

template <class Kernel>
TW_INLINE auto rank_at(const Kernel& kernel, int row, int at) {
  using Rank = typename Kernel::Rank;
  const Rank rank = (Rank)rank_of(kernel.operand0()[(i64)row * kernel.length() + at]);
  return (Kernel::DESCENDING ? ~rank : rank) & ~Rank(0) >> (8 * sizeof(Rank) - Kernel::BITS);
}

// The sum of the values of the block's earlier threads. `totals` has room for each warp's.
template <class T>
TW_INLINE T sum_before(T value, T* totals) {
  T sum = value;
  EACH(step, 5) {
    const T other = __shfl_up_sync(~0u, sum, 1 << step);
    if (threadIdx.x % 32 >= 1 << step) sum += other;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = sum;
  __syncthreads();
  EACH(warp, 7) if (warp < threadIdx.x / 32) sum += totals[warp];
  return sum - value;
}

// The bits that are set in any thread's value.
template <class T>
TW_INLINE T bits_in_block(T value, T* each_warp) {
  EACH(step, 5) value |= __shfl_xor_sync(~0u, value, 1 << step);
  __syncthreads();
  if (threadIdx.x % 32 == 0) each_warp[threadIdx.x / 32] = value;
  __syncthreads();
  EACH(warp, 8) value |= each_warp[warp];
  return value;
}

// A bitonic network over a row that TEAM lanes hold ITEMS entries each of.
template <class Kernel>
TW_INLINE void sort_in_warp(const Kernel& kernel, int block) {
  using Rank = typename Kernel::Rank;
  constexpr int TEAM = Kernel::TEAM, ITEMS = Kernel::ITEMS;
  const int lane = threadIdx.x % TEAM, row = block * (256 / TEAM) + threadIdx.x / TEAM;
  const bool has_row = row < kernel.rows();
  Rank ranks[ITEMS];
  int places[ITEMS];
  EACH(i, ITEMS) {
    places[i] = i * TEAM + lane;
    ranks[i] = has_row && places[i] < kernel.length() ? rank_at(kernel, row, places[i]) : ~Rank(0);
  }
  // From here on, item i of a lane is entry lane * ITEMS + i.
  EACH(level, Kernel::LEVELS) EACH(step, Kernel::LEVELS) {
    if (step > level) continue;
    const int gap = 1 << (level - step), partner = step == 0 ? 2 * gap - 1 : gap;
    Rank other_ranks[ITEMS];
    int others[ITEMS];
    EACH(i, ITEMS) {
      const int item = i ^ partner % ITEMS;
      other_ranks[i] = gap < ITEMS ? ranks[item] : __shfl_xor_sync(~0u, ranks[item], partner / ITEMS);
      others[i] = gap < ITEMS ? places[item] : __shfl_xor_sync(~0u, places[item], partner / ITEMS);
    }
    EACH(i, ITEMS) {
      const bool is_later = gap < ITEMS ? i & gap : lane & gap / ITEMS;
      const bool is_ahead = ranks[i] < other_ranks[i] || (ranks[i] == other_ranks[i] && places[i] < others[i]);
      if (is_ahead == is_later) ranks[i] = other_ranks[i], places[i] = others[i];
    }
  }
  EACH(i, ITEMS) if (has_row && lane * ITEMS + i < kernel.count()) kernel.result()[(i64)row * kernel.count() + lane * ITEMS + i] = places[i];
}

// Ranks with their positions in scratch space, which holds two such sets of room() entries.
template <class Rank>
struct Entries {
  Rank* ranks;
  int* places;

  template <class Kernel>
  static TW_INLINE Entries in(const Kernel& kernel, int set, i64 first) {
    Rank* start = (Rank*)(kernel.scratch() + set * (i64)kernel.room() * (sizeof(Rank) / 4 + 1));
    return {start + first, (int*)(start + kernel.room()) + first};
  }
};

// Up to 256 * ITEMS entries in a block's registers. Each warp has a stretch of them.
template <class Rank, int ITEMS>
struct SortTile {
  static constexpr int SIZE = 256 * ITEMS;
  struct Shared {
    u64 each_warp[8];
    int counts[8][256], shifts[256];
    Rank ranks[SIZE];
    int places[SIZE];
  };
  Shared& shared = *(Shared*)ptx::dynamic_shared();
  const int size, items = count_of(size, 256), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Rank ranks[ITEMS];
  int places[ITEMS];

  TW_INLINE explicit SortTile(int entries) : size(least(entries, 256 * ITEMS)) {}
  TW_INLINE int number(int i) const { return (warp * items + i) * 32 + lane; }
  TW_INLINE bool has(int i) const { return i < items && number(i) < size; }

  template <class Kernel>
  TW_INLINE void read_keys(const Kernel& kernel, int row, int first) {
    EACH(i, ITEMS) places[i] = first + number(i), ranks[i] = has(i) ? rank_at(kernel, row, places[i]) : 0;
  }

  TW_INLINE void read(Entries<Rank> from) {
    EACH(i, ITEMS) ranks[i] = has(i) ? from.ranks[number(i)] : 0, places[i] = has(i) ? from.places[number(i)] : 0;
  }

  // The bits in which some rank differs from `any`.
  TW_INLINE Rank varying_bits(Rank any) {
    Rank bits = 0;
    EACH(i, ITEMS) if (has(i)) bits |= ranks[i] ^ any;
    return bits_in_block(bits, (Rank*)shared.each_warp);
  }

  // Puts the entries in the order of a digit. Gives how many have one below the thread's number.
  template <int WIDTH>
  TW_INLINE int sort_by_digit(int shift) {
    const auto digit_of = [&](int i) { return (int)(ranks[i] >> shift) & (1 << WIDTH) - 1; };
    EACH(i, 8) shared.counts[warp][i * 32 + lane] = 0;
    __syncwarp();
    int earlier[ITEMS];
    EACH(i, ITEMS) {
      if (i >= items) continue;
      const int digit = digit_of(i);
      unsigned peers = __ballot_sync(~0u, has(i));
      EACH(bit, WIDTH) peers &= __ballot_sync(~0u, digit >> bit & 1) ^ ((digit >> bit & 1) - 1);
      const int before = shared.counts[warp][digit], ahead = __popc(peers & (1u << lane) - 1);
      __syncwarp();
      if (has(i) && ahead == 0) shared.counts[warp][digit] = before + __popc(peers);
      __syncwarp();
      earlier[i] = before + ahead;
    }
    __syncthreads();
    int before_warp[8], total = 0;
    EACH(other, 8) before_warp[other] = total, total += shared.counts[other][threadIdx.x];
    const int start = sum_before(total, (int*)shared.each_warp);
    EACH(other, 8) shared.counts[other][threadIdx.x] = start + before_warp[other];
    __syncthreads();
    EACH(i, ITEMS) if (has(i)) {
      const int to = shared.counts[warp][digit_of(i)] + earlier[i];
      shared.ranks[to] = ranks[i], shared.places[to] = places[i];
    }
    __syncthreads();
    read({shared.ranks, shared.places});
    return start;
  }

  // Writes the first `wanted` entries of the order, as they lie now. It settles a digit of the last
  // one's rank at a time, from the top, until those that share these digits are all wanted.
  template <int BITS>
  TW_INLINE void select(int wanted, Entries<Rank> to) {
    int left = least(wanted, size), shift = (BITS - 1) / 8 * 8;
    Rank found = 0;
    for (;; shift -= 8) {
      shared.counts[0][threadIdx.x] = 0;
      __syncthreads();
      EACH(i, ITEMS) if (has(i) && ranks[i] >> shift >> 8 == found) atomicAdd(&shared.counts[0][ranks[i] >> shift & 255], 1);
      __syncthreads();
      const int own = shared.counts[0][threadIdx.x], before = sum_before(own, (int*)shared.each_warp);
      if (before < left && left <= before + own) shared.shifts[0] = threadIdx.x, shared.shifts[1] = left - before, shared.shifts[2] = own;
      __syncthreads();
      found = found << 8 | shared.shifts[0], left = shared.shifts[1];
      if (shift == 0 || left == shared.shifts[2]) break;
    }
    // The low half counts the entries ahead of what was found, and the high half those that tie with it.
    const auto kind = [&](int i) { return !has(i) ? 0 : ranks[i] >> shift < found ? 1 : ranks[i] >> shift == found ? 1 << 16 : 0; };
    int own = 0;
    EACH(i, ITEMS) own += kind(i);
    int before = __shfl_sync(~0u, sum_before(own, (int*)shared.each_warp), 0);
    EACH(i, ITEMS) {
      const unsigned ahead = __ballot_sync(~0u, kind(i) == 1), ties = __ballot_sync(~0u, kind(i) > 1), lower = (1u << lane) - 1;
      const int ties_before = (before >> 16) + __popc(ties & lower), at = (before & 0xFFFF) + __popc(ahead & lower) + least(ties_before, left);
      if (kind(i) == 1 || (kind(i) > 1 && ties_before < left)) to.ranks[at] = ranks[i], to.places[at] = places[i];
      before += __popc(ahead) + (__popc(ties) << 16);
    }
  }
};

// A row has held() candidates: its keys in ROUND 0, and after that what the round before kept.
template <class Kernel, class Tile>
TW_INLINE void read_candidates(const Kernel& kernel, Tile& tile, int row, int first) {
  if constexpr (Kernel::ROUND == 0) tile.read_keys(kernel, row, first);
  else tile.read(Entries<typename Kernel::Rank>::in(kernel, (Kernel::ROUND - 1) % 2, (i64)row * kernel.held() + first));
}

// Each tile of a row's candidates keeps its first count(), which makes kept() for the row.
template <class Kernel>
TW_INLINE void select_in_tiles(const Kernel& kernel, int block) {
  using Rank = typename Kernel::Rank;
  constexpr int SIZE = 256 * Kernel::ITEMS;
  const int tiles = count_of<int>(kernel.held(), SIZE), row = quotient(block, tiles), number = block - row * tiles;
  SortTile<Rank, Kernel::ITEMS> tile(kernel.held() - number * SIZE);
  read_candidates(kernel, tile, row, number * SIZE);
  const i64 first = (i64)row * kernel.kept() + number * kernel.count();
  tile.template select<Kernel::BITS>(kernel.count(), Entries<Rank>::in(kernel, Kernel::ROUND % 2, first));
}

// A radix sort of candidates that fit in one tile.
template <class Kernel>
TW_INLINE void sort_in_block(const Kernel& kernel, int row) {
  using Rank = typename Kernel::Rank;
  constexpr int WIDTH = Kernel::WIDTH;
  SortTile<Rank, Kernel::ITEMS> tile(kernel.held());
  read_candidates(kernel, tile, row, 0);
  if (tile.size <= 128) {
    // So few are placed sooner by counting those ahead of each.
    if (tile.has(0)) tile.shared.ranks[threadIdx.x] = tile.ranks[0];
    __syncthreads();
    if (!tile.has(0)) return;
    int ahead = 0;
    _Pragma("unroll 8") for (int other = 0; other < tile.size; other++) {
      ahead += other < threadIdx.x ? tile.shared.ranks[other] <= tile.ranks[0] : tile.shared.ranks[other] < tile.ranks[0];
    }
    if (ahead < kernel.count()) kernel.result()[(i64)row * kernel.count() + ahead] = tile.places[0];
    return;
  }
  const Rank varying = tile.varying_bits(tile.size > 0 ? rank_at(kernel, row, 0) : 0);
  _Pragma("unroll 1") for (int shift = 0; shift < Kernel::BITS; shift += WIDTH) {
    if (varying >> shift & (1 << WIDTH) - 1) tile.template sort_by_digit<WIDTH>(shift);
  }
  EACH(i, Kernel::ITEMS) if (tile.has(i) && tile.number(i) < kernel.count()) kernel.result()[(i64)row * kernel.count() + tile.number(i)] = tile.places[i];
}

// A block's part in one pass of a radix sort of long rows, which orders them by the digit number ROUND.
// Each tile counts its digits, and then moves its entries to where those of the tiles before it end.
template <class Kernel>
struct RadixPass {
  using Rank = typename Kernel::Rank;
  using Tile = SortTile<Rank, Kernel::ITEMS>;
  static constexpr int WIDTH = Kernel::WIDTH, SHIFT = Kernel::ROUND * WIDTH, MASK = (1 << WIDTH) - 1;
  // Integers of unknown size seldom use most of their digits, whose passes are then skipped.
  static constexpr bool SKIPS = sizeof(Rank) == 8;
  const Kernel& kernel;
  const int tiles, row, number;
  // For each tile, the bits in which it differs from the row's first key.
  u64* const varying = (u64*)kernel.tables() + (i64)row * tiles;
  // For each tile, and then for the whole row, how often each digit occurs.
  int* const counts = kernel.tables() + 2 * (i64)kernel.rows() * tiles + (i64)row * (tiles + 1) * 256;
  int passes_before = Kernel::ROUND;
  bool is_needed = true, is_last = SHIFT + WIDTH >= Kernel::BITS;

  TW_INLINE RadixPass(const Kernel& kernel, int block, int blocks_per_row)
      : kernel(kernel), tiles(count_of<int>(kernel.length(), Tile::SIZE)), row(quotient(block, blocks_per_row)), number(block - row * blocks_per_row) {}

  TW_INLINE void find_skipped() {
    if constexpr (SKIPS) {
      u64 bits = 1;
      for (int tile = threadIdx.x; tile < tiles; tile += 256) bits |= varying[tile];
      bits = bits_in_block(bits, (u64*)ptx::dynamic_shared());
      passes_before = 0;
      EACH(pass, Kernel::ROUND) passes_before += (bits >> pass * WIDTH & MASK) != 0;
      is_needed = bits >> SHIFT & MASK, is_last = bits >> SHIFT >> WIDTH == 0;
    }
  }

  TW_INLINE void read(Tile& tile) const {
    if constexpr (Kernel::ROUND == 0) tile.read_keys(kernel, row, number * Tile::SIZE);
    else tile.read(Entries<Rank>::in(kernel, (passes_before - 1) % 2, (i64)row * kernel.length() + number * Tile::SIZE));
  }
};

template <class Kernel>
TW_INLINE void count_digits(const Kernel& kernel, int block) {
  using Pass = RadixPass<Kernel>;
  Pass pass(kernel, block, count_of<int>(kernel.length(), Pass::Tile::SIZE));
  if constexpr (Kernel::ROUND > 0) pass.find_skipped();
  if (!pass.is_needed) return;
  typename Pass::Tile tile(kernel.length() - pass.number * Pass::Tile::SIZE);
  pass.read(tile);
  int* const counts = tile.shared.shifts;
  counts[threadIdx.x] = 0;
  __syncthreads();
  EACH(i, Kernel::ITEMS) if (tile.has(i)) atomicAdd(&counts[tile.ranks[i] >> Pass::SHIFT & Pass::MASK], 1);
  __syncthreads();
  pass.counts[pass.number * 256 + threadIdx.x] = counts[threadIdx.x];
  if constexpr (Pass::SKIPS && Kernel::ROUND == 0) {
    const u64 bits = tile.varying_bits(rank_at(kernel, pass.row, 0));
    if (threadIdx.x == 0) pass.varying[pass.number] = bits;
  }
}

// Replaces each tile's counts by the sums of those before it. A block has eight digits, and a thread
// has one of them in a stretch of the tiles.
template <class Kernel>
TW_INLINE void sum_digit_counts(const Kernel& kernel, int block) {
  RadixPass<Kernel> pass(kernel, block, count_of(1 << Kernel::WIDTH, 8));
  pass.find_skipped();
  if (!pass.is_needed) return;
  int* const sums = (int*)(ptx::dynamic_shared() + 64);
  int* const counts = pass.counts + pass.number * 8 + threadIdx.x % 8;
  const int stretch = threadIdx.x / 8, each = count_of(pass.tiles, 32), first = stretch * each, end = least(first + each, pass.tiles);
  int sum = 0;
  _Pragma("unroll 8") for (int tile = first; tile < end; tile++) sum += counts[tile * 256];
  sums[threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
  for (int other = 0; other < stretch; other++) sum += sums[other * 8 + threadIdx.x % 8];
  for (int tile = first; tile < end; tile += 8) {
    int own[8];
    EACH(i, 8) own[i] = tile + i < end ? counts[(tile + i) * 256] : 0;
    EACH(i, 8) if (tile + i < end) counts[(tile + i) * 256] = sum, sum += own[i];
  }
  if (stretch == 31) counts[pass.tiles * 256] = sum;
}

// Unless the counts have been SUMMED, there are few enough tiles for each to add them up itself.
template <class Kernel>
TW_INLINE void move_by_digit(const Kernel& kernel, int block) {
  using Pass = RadixPass<Kernel>;
  Pass pass(kernel, block, count_of<int>(kernel.length(), Pass::Tile::SIZE));
  pass.find_skipped();
  if (!pass.is_needed) return;
  typename Pass::Tile tile(kernel.length() - pass.number * Pass::Tile::SIZE);
  pass.read(tile);
  int before = 0, total = 0;
  if (threadIdx.x <= Pass::MASK) {
    if constexpr (Kernel::SUMMED) {
      before = pass.counts[pass.number * 256 + threadIdx.x], total = pass.counts[pass.tiles * 256 + threadIdx.x];
    } else {
      _Pragma("unroll 16") for (int other = 0; other < pass.tiles; other++) {
        const int count = pass.counts[other * 256 + threadIdx.x];
        before += other < pass.number ? count : 0, total += count;
      }
    }
  }
  const int start = tile.template sort_by_digit<Pass::WIDTH>(Pass::SHIFT);
  tile.shared.shifts[threadIdx.x] = sum_before(total, (int*)tile.shared.each_warp) + before - start;
  __syncthreads();
  const auto sorted = Entries<typename Kernel::Rank>::in(kernel, pass.passes_before % 2, (i64)pass.row * kernel.length());
  EACH(i, Kernel::ITEMS) if (tile.has(i)) {
    const int to = tile.number(i) + tile.shared.shifts[tile.ranks[i] >> Pass::SHIFT & Pass::MASK];
    if (!pass.is_last) sorted.ranks[to] = tile.ranks[i], sorted.places[to] = tile.places[i];
    else if (to < kernel.count()) kernel.result()[(i64)pass.row * kernel.count() + to] = tile.places[i];
  }
}
