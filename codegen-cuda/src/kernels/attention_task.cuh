// How attention is cut up. A task keeps OWN rows of one head on chip, 64 for each warpgroup, and streams
// the other side past them in steps of STREAMED rows. Its own rows are queries unless it OWNS_KEYS.
// Either side has a FIRST tensor, the queries or the keys, and a SECOND, the results' gradient or the values.
enum Side { FIRST, SECOND };

// A task's own rows, by way of which its results also leave. The forward pass loads only the first side.
template <class First, class Second, bool IS_GRADIENT> struct OwnTiles { First first; Second second; };
template <class First, class Second> struct OwnTiles<First, Second, false> { union { First first; Second second; }; };

template <class Kernel>
struct Task {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  static constexpr int OWN = Kernel::OWN, STREAMED = Kernel::STREAMED;
  static constexpr bool OWNS_KEYS = Kernel::OWNS_KEYS, CAUSAL = Kernel::CAUSAL;
  // A task for keys adds up the gradients from SUMMED query heads, which take turns at the steps.
  static constexpr int HEADS = OWNS_KEYS ? Kernel::GRADIENT_HEADS : Kernel::HEADS, SUMMED = Kernel::HEADS / HEADS;

  template <int ROWS, Side SIDE> using Tile = HeadTile<T, ROWS, SIDE == FIRST ? Kernel::WIDTH : Kernel::VALUE_WIDTH, Kernel::EXACT>;
  using Own = OwnTiles<Tile<OWN, FIRST>, Tile<OWN, SECOND>, Kernel::IS_GRADIENT>;

  const Kernel& kernel;
  int batch, head;
  // The first own row, the first query's position among the keys, and how many keys may be read.
  Index top, start, keys;

  struct Place { int batch, head, tile; };

  // Tasks take a few heads at a time, which then stay in L2. Of those, the ones that see the most go first.
  static TW_INLINE Place place(const Kernel& kernel, int number) {
    const int tiles = count_of(OWNS_KEYS ? kernel.keys() : kernel.queries(), OWN);
    const TilePlace at = place_tile<Kernel::BAND>(number, kernel.batch() * HEADS, tiles, 1, kernel.is_reversed);
    return {at.m / HEADS, at.m % HEADS, OWNS_KEYS ? at.n : tiles - 1 - at.n};
  }

  static TW_INLINE Task at(const Kernel& kernel, Place place) {
    const Index start = kernel.start(place.batch);
    const Index keys = CAUSAL ? greatest<Index>(least<Index>(kernel.keys(), start + kernel.queries()), 0) : kernel.keys();
    return {kernel, place.batch, place.head, (Index)place.tile * OWN, start, keys};
  }

  // The streamed rows that any own row may see.
  TW_INLINE Index from() const { return OWNS_KEYS && CAUSAL ? top : 0; }
  TW_INLINE Index end() const {
    if constexpr (OWNS_KEYS) return kernel.queries();
    else return CAUSAL ? greatest<Index>(least<Index>(keys, start + top + OWN), 0) : keys;
  }

  TW_INLINE int query_head(int step) const { return head * SUMMED + (unsigned)step % SUMMED; }
  TW_INLINE int key_head() const { return head * SUMMED / (Kernel::HEADS / Kernel::KV_HEADS); }
  // The query head among those of all batches.
  TW_INLINE Index flat_head(int step) const { return (Index)batch * Kernel::HEADS + query_head(step); }

  template <bool OF_KEYS, Side SIDE>
  TW_INLINE auto rows(int step) const {
    if constexpr (OF_KEYS) {
      auto rows = Attended<Kernel>::of(kernel, batch, query_head(0), SIDE == SECOND);
      rows.count = keys;
      return rows;
    } else if constexpr (SIDE == FIRST) return kernel.q(batch, query_head(step));
    else return kernel.d_out(batch, query_head(step));
  }
};

// What key gradients need to know of a step's queries: the shift and the peak that make their scores
// probabilities, which come with the first side, and their expected gradients, which come with the second.
template <class Kernel>
struct Notes {
  using Index = typename Kernel::Index;
  enum { SHIFT, EXPECTED, PEAK, KINDS = 2 + Kernel::HAS_SCORE };
  struct Note { float value, peak; };
  alignas(8) float values[KINDS][Kernel::OWNS_KEYS ? Kernel::STREAMED : 2];

  static TW_INLINE Note read(const Kernel& kernel, Side side, Index head, Index query) {
    const float* lse = kernel.lse(head) + query * (1 + Kernel::HAS_SCORE);
    const bool exists = query < kernel.queries();
    return {load(side == FIRST ? lse + Kernel::HAS_SCORE : kernel.scratch(head) + query, exists), load(lse, Kernel::HAS_SCORE && side == FIRST && exists)};
  }

  TW_INLINE void put(Side side, int column, Note note) {
    values[side][column] = side == FIRST ? note.value * -LOG2_E : note.value;
    if (Kernel::HAS_SCORE && side == FIRST) values[KINDS - 1][column] = note.peak;
  }

  // That of the query at a thread's score.
  TW_INLINE float get(int kind, int j, int r) const {
    const float2 both = *(const float2*)&values[least<int>(kind, KINDS - 1)][own_col(j, 0)];
    return r % 2 ? both.y : both.x;
  }
};

// A task's steps: over all the streamed tiles that it may see, or those that the mask does not hide.
template <class Kernel>
struct Walk : Task<Kernel> {
  using Index = typename Kernel::Index;
  static constexpr int STREAMED = Kernel::STREAMED, TILE = Kernel::MASK_TILE, PARTS = Kernel::HAS_TILES ? TILE / STREAMED : 1;
  static constexpr int WARPGROUPS = Kernel::OWN / TILE, SUMMED = Task<Kernel>::SUMMED;
  // What a tile is to a warpgroup, as bits.
  enum { SEEN = 1, PARTIAL = 2 };
  struct List {
    int count;
    // A tile's number, and then two bits for each warpgroup.
    unsigned tiles[Kernel::MOST_TILES];
  };
  const List& list;
  int first_tile, steps;

  // One whole warp does this before any thread calls `of`.
  static TW_INLINE void make_list(const Task<Kernel>& task, List& list) {
    if constexpr (Kernel::HAS_TILES) {
      const int lane = threadIdx.x % 32, tiles = count_of(task.end(), TILE);
      const int last = count_of(Kernel::OWNS_KEYS ? task.kernel.keys() : task.kernel.queries(), TILE) - 1;
      int count = 0;
      _Pragma("unroll 1") for (int base = task.from() / TILE; base < tiles; base += 32) {
        const int tile = base + lane;
        unsigned kinds = 0;
        bool is_seen = false;
        if (tile < tiles) EACH(turn, SUMMED) EACH(group, WARPGROUPS) {
          const int own = least<int>(task.top / TILE + group, last);
          const Modifiers<Kernel> modifiers{task.kernel, task.flat_head(turn)};
          const float kind = Kernel::OWNS_KEYS ? modifiers.tiles(tile, own) : modifiers.tiles(own, tile);
          is_seen |= kind > 0, kinds |= ((kind > 0) * SEEN | (kind < 2) * PARTIAL) << 2 * group;
        }
        const unsigned seen = __ballot_sync(~0u, is_seen);
        if (is_seen) list.tiles[count + __popc(seen & (1u << lane) - 1)] = tile << 2 * WARPGROUPS | kinds;
        count += __popc(seen);
      }
      if (lane == 0) list.count = count;
    }
  }

  static TW_INLINE Walk of(const Task<Kernel>& task, const List& list) {
    if constexpr (Kernel::HAS_TILES) return {task, list, 0, __shfl_sync(~0u, list.count, 0) * PARTS * SUMMED};
    const int first_tile = task.from() / STREAMED;
    return {task, list, first_tile, greatest<int>(count_of(task.end(), STREAMED) - first_tile, 0) * SUMMED};
  }

  // Through a shuffle, so that the compiler knows that the warp agrees on it.
  TW_INLINE int entry(int step) const { return __shfl_sync(~0u, (int)list.tiles[(unsigned)step / (PARTS * SUMMED)], 0); }

  // The step's first streamed row.
  TW_INLINE Index row(int step) const {
    const int tile = (unsigned)step / SUMMED;
    if constexpr (Kernel::HAS_TILES) return (Index)(entry(step) >> 2 * WARPGROUPS) * TILE + tile % PARTS * STREAMED;
    else return (Index)(first_tile + tile) * STREAMED;
  }

  TW_INLINE int kind(int step) const {
    if constexpr (Kernel::HAS_TILES) return entry(step) >> (WARPGROUPS > 1 ? group_row() / TILE * 2 : 0) & (SEEN | PARTIAL);
    else return SEEN | Kernel::HAS_MASK * PARTIAL;
  }

  // Whether the step is anything to the thread's warpgroup.
  TW_INLINE bool sees(int step) const {
    const Index own = this->top + (WARPGROUPS > 1 ? group_row() : 0);
    if (WARPGROUPS > 1 && own >= (Kernel::OWNS_KEYS ? this->kernel.keys() : this->kernel.queries())) return false;
    if (!(kind(step) & SEEN)) return false;
    return !Kernel::CAUSAL || (Kernel::OWNS_KEYS ? row(step) + STREAMED > own : row(step) < this->start + own + 64);
  }

  // The thread's share of the step's scores, with the mask applied.
  TW_INLINE Patch<Kernel> patch(int step) const {
    Patch<Kernel> patch{{this->kernel, this->flat_head(step)}, this->top, row(step)};
    if constexpr (Kernel::HAS_MASK) if (kind(step) & PARTIAL) patch.apply_mask();
    return patch;
  }
};
