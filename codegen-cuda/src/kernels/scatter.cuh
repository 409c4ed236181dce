// Scatters with no atomics. A kernel combines rows by Op, from nothing(), and has an epilogue and
//   index(batch, row);
//   source(batch, rows, group, values), which gives a vector of each row that is not negative.

// A block owns a tile of the result, picks out the source rows that land in it, and takes them in order.
template <class Kernel>
TW_INLINE void scatter(const Kernel& kernel, int block) {
  using Index = typename Kernel::Index;
  constexpr int THREADS = 256, WARPS = THREADS / 32, SLOTS = Kernel::TILE_SLOTS, COLS = Kernel::TILE_COLS;
  constexpr int PER_THREAD = 4, PER_WARP = 32 * PER_THREAD, IN_FLIGHT = 8;
  struct Shared {
    float tile[SLOTS * COLS];
    // The rows that land here, each as its number in this round and its slot.
    ushort2 found[WARPS * PER_WARP];
    int counts[WARPS];
  };
  Shared& shared = *(Shared*)ptx::dynamic_shared();

  const Sizes<Index> size = kernel.sizes();
  const TilePlace tile = place_tile<1>(block, count_of(size.m, SLOTS), count_of(size.n, COLS), size.batch, kernel.is_reversed);
  const Index top = (Index)tile.m * SLOTS, left = (Index)tile.n * COLS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, col = threadIdx.x % COLS, owner = threadIdx.x / COLS;
  for (int i = threadIdx.x; i < SLOTS * COLS; i += THREADS) shared.tile[i] = kernel.nothing();

  for (Index first = 0; first < size.k; first += WARPS * PER_WARP) {
    u64 slots[PER_THREAD];
    unsigned hits[PER_THREAD];
    EACH(i, PER_THREAD) {
      const Index row = first + warp * PER_WARP + i * 32 + lane;
      slots[i] = row < size.k ? (u64)kernel.index(tile.batch, row) - top : SLOTS;
    }
    int own = 0;
    EACH(i, PER_THREAD) own += __popc(hits[i] = __ballot_sync(~0u, slots[i] < SLOTS));
    if (!__syncthreads_or(own)) continue;
    if (lane == 0) shared.counts[warp] = own;
    __syncthreads();
    int place = 0, count = 0;
    EACH(other, WARPS) place += other < warp ? shared.counts[other] : 0, count += shared.counts[other];
    EACH(i, PER_THREAD) {
      const ushort2 entry = make_ushort2(warp * PER_WARP + i * 32 + lane, slots[i]);
      if (slots[i] < SLOTS) shared.found[place + __popc(hits[i] & ((1u << lane) - 1))] = entry;
      place += __popc(hits[i]);
    }
    __syncthreads();
    for (int next = 0; next < count; next += IN_FLIGHT) {
      float values[IN_FLIGHT][1];
      Index rows[IN_FLIGHT];
      int places[IN_FLIGHT];
      EACH(i, IN_FLIGHT) {
        const ushort2 entry = shared.found[least(next + i, count - 1)];
        const bool is_mine = next + i < count && entry.y % (THREADS / COLS) == owner && left + col < size.n;
        places[i] = is_mine ? entry.y * COLS + col : -1;
        rows[i] = is_mine ? first + entry.x : -1;
      }
      kernel.source(tile.batch, rows, left + col, values);
      EACH(i, IN_FLIGHT) if (places[i] >= 0) shared.tile[places[i]] = Kernel::Op::of(shared.tile[places[i]], values[i][0]);
    }
  }
  __syncthreads();
  const Index base = tile.batch * size.m;
  finish_tile<THREADS, SLOTS, COLS, COLS, 1>(kernel, shared.tile, base + top, base + size.m, left, 0);
}

// A thread's vector of the total of some rows, where those are sorted by slot. Lest a slot with many
// rows hold the rest up, each CHUNK of rows that has only one slot is totalled beforehand, and so on up
// to the kernel's LEVEL. A TEAM of threads has neighbouring vectors. Blocks finish those columns before
// they start on the next, so that a gathered table's share stays in L2.
template <class Kernel>
struct Segment {
  using Index = typename Kernel::Index;
  static constexpr int CHUNK = 64, LANES = Kernel::LANES, IN_FLIGHT = Kernel::IN_FLIGHT;
  const Kernel& kernel;
  const Sizes<Index> size = kernel.sizes();
  Index batch, line, group;
  bool exists;
  float total[LANES];

  // Each problem has this many `lines`, which are slots or chunks.
  TW_INLINE Segment(const Kernel& kernel, int block, Index lines) : kernel(kernel) {
    const int down = count_of<Index>(size.batch * lines, 256 / Kernel::TEAM), across = quotient(block, down);
    const Index number = (Index)(block - across * down) * (256 / Kernel::TEAM) + threadIdx.x / Kernel::TEAM;
    batch = quotient(number, lines), line = number - batch * lines, group = across * Kernel::TEAM + threadIdx.x % Kernel::TEAM;
    exists = batch < size.batch && group * LANES < size.n;
    EACH(l, LANES) total[l] = kernel.nothing();
  }

  template <int LEVEL>
  TW_INLINE float* total_of(int chunk) const {
    i64 before = 0, chunks = size.k / CHUNK;
    EACH(level, LEVEL - 1) before += size.batch * chunks, chunks /= CHUNK;
    return kernel.scratch() + (before + batch * chunks + chunk) * count_of(size.n, 8) * 8 + group * LANES;
  }

  // Takes in the rows, or above level 0 the chunks, from `first` to `end`. Those that make whole chunks
  // are left to the next level, if that is no higher than TOP.
  template <int LEVEL, int TOP>
  TW_INLINE void take(int first, int end) {
    const int first_chunk = count_of(first, CHUNK), end_chunk = end / CHUNK;
    const int skipped = LEVEL < TOP ? greatest(end_chunk - first_chunk, 0) * CHUNK : 0;
    _Pragma("unroll 1") for (int next = first; next < end - skipped; next += IN_FLIGHT) {
      Index rows[IN_FLIGHT];
      float values[IN_FLIGHT][LANES];
      EACH(i, IN_FLIGHT) rows[i] = next + i >= end - skipped ? -1 : next + i + (next + i >= first_chunk * CHUNK ? skipped : 0);
      if constexpr (LEVEL == 0) {
        kernel.source(batch, rows, group, values);
      } else {
        EACH(i, IN_FLIGHT) {
          Pack<float, LANES> pack;
          if (rows[i] >= 0) pack.read(total_of<LEVEL>(rows[i]));
          EACH(l, LANES) values[i][l] = pack[l];
        }
      }
      EACH(i, IN_FLIGHT) if (rows[i] >= 0) EACH(l, LANES) total[l] = Kernel::Op::of(total[l], values[i][l]);
    }
    if constexpr (LEVEL < TOP) {
      if (skipped > 0) take<LEVEL + 1, TOP>(first_chunk, end_chunk);
    }
  }
};

template <class Kernel>
TW_INLINE void total_chunks(const Kernel& kernel, int block) {
  constexpr int LEVEL = Kernel::LEVEL, CHUNK = Segment<Kernel>::CHUNK;
  int rows = 1;
  EACH(level, LEVEL) rows *= CHUNK;
  Segment<Kernel> own(kernel, block, kernel.sizes().k / rows);
  if (!own.exists || kernel.index(own.batch, own.line * rows) != kernel.index(own.batch, own.line * rows + rows - 1)) return;
  own.template take<LEVEL - 1, LEVEL - 1>(own.line * CHUNK, (own.line + 1) * CHUNK);
  packed<float>(own.total).write(own.template total_of<LEVEL>(own.line));
}

// start(batch, slot) is the first of a slot's rows.
template <class Kernel>
TW_INLINE void total_segments(const Kernel& kernel, int block) {
  Segment<Kernel> own(kernel, block, kernel.sizes().m);
  if (!own.exists) return;
  const auto row = own.batch * own.size.m + own.line;
  typename Kernel::template Loads<1> loads;
  kernel.fetch(loads, row, 1, row + 1, own.group);
  own.template take<0, Kernel::LEVEL>(kernel.start(own.batch, own.line), kernel.start(own.batch, own.line + 1));
  const auto accumulator = [&](int, int, float (&values)[Kernel::LANES]) { EACH(l, Kernel::LANES) values[l] = own.total[l]; };
  float no_sums[1][Kernel::LANES];
  kernel.finish(loads, row, 1, row + 1, own.group, accumulator, no_sums);
}
