// The tiles and products that attention is made of. A warp has 16 rows of a left operand, and holds
// them of a result in registers; right operands lie in shared memory. Both tiers lay these out alike, so
// they differ only in the instruction that multiplies. f32 takes the portable tier's on both, since wgmma
// cannot transpose it.

// A tensor's rows for one batch and head.
template <class T, class Index>
struct Rows {
  T* first;
  Index pitch, count;

  TW_INLINE T* row(Index number) const { return first + number * pitch; }
};

// sums += left x right, for a right operand of eight columns. EXACT makes an f32 product of three tf32 ones.
template <class T, bool EXACT>
TW_INLINE void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned low, unsigned high) {
  if constexpr (is_half<T>) mma<T>(sums, left, low, high);
  else if constexpr (EXACT) {
    const auto head = [](unsigned x) { return x + 0x1000 & 0xFFFFE000; };
    const auto tail = [&](unsigned x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(head(x))); };
    unsigned heads[4], tails[4];
    EACH(r, 4) heads[r] = head(left[r]), tails[r] = tail(left[r]);
    // Tensor cores truncate as they add, so the running sums stay outside them.
    float terms[4] = {};
    ptx::mma_tf32(terms, tails, head(low), head(high));
    ptx::mma_tf32(terms, heads, tail(low), tail(high));
    ptx::mma_tf32(terms, heads, head(low), head(high));
    EACH(r, 4) sums[r] += terms[r];
  } else {
    // About half of tf32's last place, in one instruction that keeps NaN. The tensor core then truncates.
    const auto raised = [](unsigned x) { return __float_as_uint(__uint_as_float(x) * 0x1.0017p0f); };
    const unsigned own[4] = {raised(left[0]), raised(left[1]), raised(left[2]), raised(left[3])};
    ptx::mma_tf32(sums, own, raised(low), raised(high));
  }
}

// ROWS by WIDTH, in slabs of 128 bytes a row whose 16-byte units are swizzled. Zeros fill up the last
// instruction's columns.
template <class T, int ROWS, int WIDTH, bool EXACT>
struct HeadTile {
  static constexpr int LANES = 16 / sizeof(T), UNITS = WIDTH / LANES, STEPS = (UNITS + 1) / 2;
  static constexpr int PADDED = is_half<T> ? 2 * STEPS : (UNITS + 7) / 8 * 8, SLAB = ROWS * 8 * LANES, SLABS = (PADDED + 7) / 8;
  static constexpr int GROUPS = PADDED * LANES / 8;
  // A warp's result that is as wide as this.
  using Sums = float[GROUPS][4];
  // A left operand that is as wide as this is tall.
  using Weights = unsigned[ROWS / (2 * LANES)][4];
  T elements[SLABS * SLAB];

  TW_INLINE T* at(unsigned row, unsigned unit) { return elements + unit / 8 * SLAB + (row * 8 + (unit % 8 ^ row % 8)) * LANES; }

  // Starts loading the rows from `top` on. Past their end lie zeros.
  template <int THREADS, int UNROLLED = (ROWS * PADDED + THREADS - 1) / THREADS, class Source, class Index>
  TW_INLINE void fill(Source rows, Index top) {
    const int thread = threadIdx.x % THREADS;
    _Pragma("unroll UNROLLED") for (int i = 0; i < (ROWS * PADDED + THREADS - 1) / THREADS; i++) {
      const bool is_even = THREADS % PADDED == 0;
      const int number = i * THREADS + thread;
      const int row = is_even ? i * (THREADS / PADDED) + thread / PADDED : number / PADDED;
      const int unit = (is_even ? thread : number) % PADDED;
      if (ROWS * PADDED % THREADS == 0 || row < ROWS) {
        const bool exists = top + row < rows.count && (UNITS == PADDED || unit < UNITS);
        ptx::copy_async(at(row, unit), rows.row(top + row) + unit * LANES, exists ? 16 : 0);
      }
    }
  }

  // The warp's rows as the left operand of many products, which IS_HELD in registers if they have room.
  // wgmma reads it where it lies: held across a loop, it is overwritten by ptxas (12.9 and 13.0).
  template <bool IS_HELD>
  struct Left {
#ifdef TW_HOPPER
    static constexpr int SLAB_UNITS = SLAB / 8;
    u64 description;
    TW_INLINE void take(HeadTile& tile) { description = ptx::describe(tile.elements + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 64, 2 * SLAB); }
#else
    HeadTile* tile;
    unsigned registers[IS_HELD ? STEPS : 1][4];
    TW_INLINE void read(unsigned (&fragment)[4], int step) const {
      ptx::load_matrices(fragment, tile->at(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16));
    }
    TW_INLINE void take(HeadTile& own) {
      tile = &own;
      if constexpr (IS_HELD) EACH(k, STEPS) read(registers[k], k);
    }
    TW_INLINE void get(unsigned (&fragment)[4], int step) const {
      if constexpr (IS_HELD) EACH(r, 4) fragment[r] = registers[step][r];
      else read(fragment, step);
    }
#endif
  };

  // Writes the warp's result, times a factor for each of a thread's two rows. Halves go by way of the
  // warp's own rows here.
  template <class Index>
  TW_INLINE void deliver(const Sums& sums, float upper, float lower, Rows<T, Index> rows, Index top) {
    const unsigned lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    const int count = least<Index>(rows.count - top, ROWS);
    if constexpr (is_half<T>) {
      const auto pair = [&](int j, int half) {
        const float factor = half ? lower : upper;
        return pair_of<T>(sums[j][2 * half] * factor, sums[j][2 * half + 1] * factor);
      };
      __syncwarp();
#ifdef TW_HOPPER
      EACH(i, STEPS) ptx::store_matrices(at(first + lane % 16, 2 * i + lane / 16), pair(2 * i, 0), pair(2 * i, 1), pair(2 * i + 1, 0), pair(2 * i + 1, 1));
#else
      EACH(j, GROUPS) EACH(half, 2) ((unsigned*)at(first + lane / 4 + 8 * half, j))[lane % 4] = pair(j, half);
#endif
      __syncwarp();
      constexpr bool IS_EVEN = 32 % PADDED == 0;
      const auto row = [&](int i) { return (int)(first + (IS_EVEN ? i * (32 / PADDED) + lane / PADDED : (i * 32 + lane) / PADDED)); };
      const auto unit = [&](int i) { return (int)((IS_EVEN ? lane : i * 32 + lane) % PADDED); };
      uint4 units[STEPS];
      EACH(i, STEPS) units[i] = *(uint4*)at(row(i), unit(i));
      EACH(i, STEPS) if (row(i) < count && (UNITS == PADDED || unit(i) < UNITS)) *(uint4*)(rows.row(top + row(i)) + unit(i) * 8) = units[i];
    } else {
      EACH(slab, PADDED / 8) EACH(r, 4) {
        const int row = first + lane / 4 + r / 2 * 8, unit = 8 * slab + lane % 4 * 2 + r % 2;
        float own[4];
        EACH(l, 4) own[l] = sums[4 * slab + l][r] * (r / 2 ? lower : upper);
        if (row < count && unit < UNITS) packed<float>(own).write(rows.row(top + row) + unit * 4);
      }
    }
  }

  // Starts sums = left x this^T.
  template <class Other>
  TW_INLINE void score(float (&sums)[ROWS / 8][4], const Other& left) {
#ifdef TW_HOPPER
    const u64 own = ptx::describe(elements, 2 * SLAB);
    ptx::begin_products();
    EACH(k, STEPS) {
      const u64 a = left.description + k / 4 * Other::SLAB_UNITS + k % 4 * 2, b = own + k / 4 * (SLAB / 8) + k % 4 * 2;
      ptx::Wgmma<T, ROWS>::template add<true, true>(sums, a, b, k > 0);
    }
    ptx::commit_products();
#else
    const int lane = threadIdx.x % 32;
    EACH(j, ROWS / 8) EACH(r, 4) sums[j][r] = 0;
    EACH(k, STEPS) {
      unsigned fragment[4];
      left.get(fragment, k);
      EACH(j, ROWS / 16) {
        unsigned right[4];
        ptx::load_matrices(right, at(16 * j + lane % 16, 2 * k + lane / 16));
        EACH(half, 2) multiply<T, EXACT>(sums[2 * j + half], fragment, right[half], right[half + 2]);
      }
    }
#endif
  }

  // Makes scores the left operand of `blend`. An f32 instruction takes its eight rows of this in the
  // order that a thread has them: the even ones and then the odd.
  static TW_INLINE void as_left(Weights& left, const float (&sums)[ROWS / 8][4]) {
    EACH(j, ROWS / 8) EACH(half, 2) {
      if constexpr (is_half<T>) left[j / 2][j % 2 * 2 + half] = pair_of<T>(sums[j][2 * half], sums[j][2 * half + 1]);
      else EACH(r, 2) left[j][2 * r + half] = __float_as_uint(sums[j][2 * half + r]);
    }
  }

  // Starts sums += left x this. In f32 a group has every fourth column of a slab, so that one load feeds
  // four instructions.
  TW_INLINE void blend(Sums& sums, const Weights& left) {
#ifdef TW_HOPPER
    const u64 own = ptx::describe(elements, 2 * SLAB);
    ptx::pin(sums);
    ptx::begin_products();
    EACH(k, ROWS / 16) ptx::Wgmma<T, 8 * GROUPS>::template add<false>(sums, left[k], own + k * 128, true);
    ptx::commit_products();
#else
    const int lane = threadIdx.x % 32;
    if constexpr (is_half<T>) {
      EACH(k, ROWS / 16) EACH(j, STEPS) {
        unsigned right[4];
        ptx::load_matrices_transposed(right, at(16 * k + lane % 16, 2 * j + lane / 16));
        EACH(half, 2) multiply<T, EXACT>(sums[2 * j + half], left[k], right[2 * half], right[2 * half + 1]);
      }
    } else {
      EACH(k, ROWS / 8) EACH(slab, PADDED / 8) {
        Pack<T, 4> right[2];
        EACH(r, 2) right[r].read(at(8 * k + lane % 4 * 2 + r, 8 * slab + lane / 4));
        EACH(l, 4) multiply<T, EXACT>(sums[4 * slab + l], left[k], right[0].words[l], right[1].words[l]);
      }
    }
#endif
  }
};

// Waits for `sums`, while the PENDING products started after it may go on.
template <int PENDING, int GROUPS>
TW_INLINE void await(float (&sums)[GROUPS][4]) {
#ifdef TW_HOPPER
  ptx::wait_products<PENDING>();
  ptx::pin(sums);
#endif
}

// Reduces over the four threads that hold a row.
template <class Op>
TW_INLINE float over_row(float value) {
  value = Op::of(value, __shfl_xor_sync(~0u, value, 1));
  return Op::of(value, __shfl_xor_sync(~0u, value, 2));
}

// The thread's row of a result, or with `half` the one eight below it, and its columns of scores.
TW_INLINE int own_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
TW_INLINE int own_col(int j, int r) { return 8 * j + threadIdx.x % 4 * 2 + r % 2; }
// The first row of the thread's warpgroup.
TW_INLINE int group_row() { return __shfl_sync(~0u, threadIdx.x / 128 * 64, 0); }
