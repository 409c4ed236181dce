// Scatter-add with no atomics. A block owns a tile of the result, picks out the source rows that
// land in it, and adds them in order.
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
  for (int i = threadIdx.x; i < SLOTS * COLS; i += THREADS) shared.tile[i] = 0;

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
      float values[IN_FLIGHT];
      int places[IN_FLIGHT];
      EACH(i, IN_FLIGHT) {
        const ushort2 entry = shared.found[least(next + i, count - 1)];
        const bool is_mine = next + i < count && entry.y % (THREADS / COLS) == owner && left + col < size.n;
        places[i] = is_mine ? entry.y * COLS + col : -1;
        values[i] = load(kernel.source(tile.batch, first + entry.x, left + col), is_mine);
      }
      EACH(i, IN_FLIGHT) if (places[i] >= 0) shared.tile[places[i]] += values[i];
    }
  }
  __syncthreads();
  const Index base = tile.batch * size.m;
  finish_tile<THREADS, SLOTS, COLS, COLS, 1>(kernel, shared.tile, base + top, base + size.m, left, 0);
}
