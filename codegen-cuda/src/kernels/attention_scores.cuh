// What a model does to attention's scores. A kernel has a function for each modifier, which is given a
// head among those of all batches, a query and a key, and changes a float. One that it lacks does nothing.

#define TW_MODIFIER(name, initial)                                                                 \
  TW_INLINE float name(Index query, Index key, float product = 0) const {                          \
    float value = initial;                                                                         \
    kernel.name(head, query, key, value, product);                                                 \
    return value;                                                                                  \
  }

template <class Kernel>
struct Modifiers {
  using Index = typename Kernel::Index;
  const Kernel& kernel;
  Index head;

  TW_MODIFIER(score, product)
  TW_MODIFIER(slope, 1)
  TW_MODIFIER(mask, 1)
  TW_MODIFIER(tiles, 1)
  TW_MODIFIER(factor, 1)
  TW_MODIFIER(sink, 0)
  TW_MODIFIER(page, 0)

  // What a score is multiplied by on its way into an exponential. A plain one is the unscaled product.
  static constexpr float UNIT = Kernel::HAS_SCORE ? 1 : Kernel::SCALE;
  // The largest of no scores. A model's own may be any finite number.
  static constexpr float LOWEST = Kernel::HAS_SCORE ? -0x1.fffffep127f : -0x1p100f;

  // Adds the sink to a query's softmax, and gives the factor that normalises its result. `total` is relative
  // to `peak`, which is in natural units.
  TW_INLINE float finish(Index query, float& peak, float& total) const {
    float share = 1;
    if constexpr (Kernel::HAS_SINK) {
      const float own = sink(least<Index>(query, kernel.queries() - 1), 0), higher = Max::of(peak, own);
      share = exponential(peak - higher), total = fmaf(total, share, exponential(own - higher)), peak = higher;
    }
    return total != 0 ? share / total : Kernel::IS_STRICT && kernel.keys() > 0 ? TW_INFINITY : 0;
  }

  TW_INLINE void write_lse(Index query, float peak, float total) const {
    float* lse = kernel.lse(head) + query * (1 + Kernel::HAS_SCORE);
    if constexpr (Kernel::HAS_SCORE) *(float2*)lse = total == 0 ? make_float2(0, 0) : make_float2(peak, logf(total));
    else *lse = total == 0 ? 0 : peak + logf(total);
  }
};

// The keys or the values that a query head attends to, which may lie in pages.
template <class Kernel>
struct Attended : Rows<const typename Kernel::Element, typename Kernel::Index> {
  using Index = typename Kernel::Index;
  Modifiers<Kernel> modifiers;
  Index per_page;

  static TW_INLINE Attended of(const Kernel& kernel, Index batch, int head, bool values) {
    const int own = head / (Kernel::HEADS / Kernel::KV_HEADS);
    return {values ? kernel.v(batch, own) : kernel.k(batch, own), {kernel, batch * Kernel::HEADS + head},
            values ? kernel.per_value_page() : kernel.per_key_page()};
  }

  TW_INLINE auto row(Index key) const {
    if constexpr (!Kernel::HAS_PAGE) return this->first + key * this->pitch;
    const Index page = modifiers.page(0, quotient<Index>(least<Index>(key, modifiers.kernel.keys() - 1), Kernel::PAGE));
    return this->first + page * per_page + remainder_of<Index>(key, Kernel::PAGE) * this->pitch;
  }
};

// The streamed tiles that a block visits: all from `first` on, or those that the mask does not hide.
// With ACROSS the block's own rows are keys, and otherwise queries.
template <class Kernel, bool ACROSS>
struct Walk {
  using Index = typename Kernel::Index;
  static constexpr int STREAMED = Kernel::STREAMED, TILE = Kernel::MASK_TILE, PARTS = TILE / STREAMED;
  static constexpr int WARPGROUPS = Kernel::OWN / TILE;
  // What a tile is to a warpgroup, as bits.
  enum { SEEN = 1, PARTIAL = 2 };
  struct List {
    int count;
    // A tile's number, and then two bits for each warpgroup.
    unsigned tiles[Kernel::MOST_TILES];
  };
  const List& list;
  int first, steps;

  // Of the streamed rows `from..end`, for `heads` heads from `head` on. The whole block must call it.
  static TW_INLINE Walk of(const Kernel& kernel, List& list, Index head, int heads, Index top, Index from, Index end) {
    if constexpr (!Kernel::HAS_TILES) return {list, (int)(from / STREAMED), greatest<int>(count_of(end, STREAMED) - from / STREAMED, 0)};
    if (threadIdx.x < 32) {
      const int last = count_of(ACROSS ? kernel.keys() : kernel.queries(), TILE) - 1, tiles = count_of(end, TILE);
      int count = 0;
      for (int base = from / TILE; base < tiles; base += 32) {
        const int tile = base + threadIdx.x;
        unsigned kinds = 0;
        bool is_seen = false;
        if (tile < tiles) EACH(h, heads) EACH(group, WARPGROUPS) {
          const int own = least<int>(top / TILE + group, last);
          const float kind = Modifiers<Kernel>{kernel, head + h}.tiles(ACROSS ? tile : own, ACROSS ? own : tile);
          is_seen |= kind > 0, kinds |= ((kind > 0) * SEEN | (kind < 2) * PARTIAL) << 2 * group;
        }
        const unsigned seen = __ballot_sync(~0u, is_seen);
        if (is_seen) list.tiles[count + __popc(seen & (1u << threadIdx.x) - 1)] = tile << 2 * WARPGROUPS | kinds;
        count += __popc(seen);
      }
      if (threadIdx.x == 0) list.count = count;
    }
    __syncthreads();
    return {list, 0, __shfl_sync(~0u, list.count, 0) * PARTS};
  }

  // Through a shuffle, so that the compiler knows that the warp agrees on it.
  TW_INLINE int entry(int step) const { return __shfl_sync(~0u, (int)list.tiles[step / PARTS], 0); }

  TW_INLINE Index row(int step) const {
    if constexpr (Kernel::HAS_TILES) return (Index)(entry(step) >> 2 * WARPGROUPS) * TILE + step % PARTS * STREAMED;
    else return (Index)(first + step) * STREAMED;
  }

  TW_INLINE int kind(int step) const {
    if constexpr (Kernel::HAS_TILES) return entry(step) >> (WARPGROUPS > 1 ? group_row() / TILE * 2 : 0) & (SEEN | PARTIAL);
    else return SEEN | Kernel::HAS_MASK * PARTIAL;
  }
};

// A thread's share of one tile of scores.
template <class Kernel, bool ACROSS>
struct Patch : Modifiers<Kernel> {
  using Index = typename Kernel::Index;
  static constexpr int GROUPS = Kernel::STREAMED / 8;
  Index top, streamed;
  // A bit for each score.
  unsigned hidden = 0;

  // Calls `visit(j, r, query, key)` for each. Places past the end are those of the last query or key.
  template <class Visit>
  TW_INLINE void each(Visit visit) const {
    EACH(j, GROUPS) EACH(r, 4) {
      const Index own = top + own_row(r / 2), other = streamed + own_col(j, r);
      const Index query = ACROSS ? other : own, key = ACROSS ? own : other;
      visit(j, r, Kernel::RAGGED_QUERIES ? least<Index>(query, this->kernel.queries() - 1) : query,
            Kernel::RAGGED_KEYS ? least<Index>(key, this->kernel.keys() - 1) : key);
    }
  }

  TW_INLINE void apply_mask() {
    each([&](int j, int r, Index query, Index key) { hidden |= (unsigned)(this->mask(query, key) == 0) << 4 * j + r; });
  }

  TW_INLINE void hide(float (&scores)[GROUPS][4], float fill) const {
    if (hidden) EACH(j, GROUPS) EACH(r, 4) if (hidden >> 4 * j + r & 1) scores[j][r] = fill;
  }
};
