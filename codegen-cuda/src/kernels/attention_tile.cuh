// The tiles and products that attention is made of. A warp has 16 rows of a left operand, and holds
// them of a result in registers; right operands lie in shared memory. Both tiers lay these out alike, so
// they differ only in the instruction that multiplies.

// A tensor's rows for one batch and head.
template <class T, class Index>
struct Rows {
  T* first;
  Index pitch, count;
};

// ROWS by WIDTH, in slabs of 64 columns whose 16-byte units are swizzled.
template <class T, int ROWS, int WIDTH>
struct HeadTile {
  static constexpr int SLAB = ROWS * 64, UNITS = WIDTH / 8;
  T elements[(WIDTH + 63) / 64 * SLAB];

  TW_INLINE T* at(int row, int unit) { return elements + unit / 8 * SLAB + row * 64 + (unit % 8 ^ row % 8) * 8; }

  // Starts loading the rows from `top` on. Past their end lie zeros.
  template <int THREADS, class Index>
  TW_INLINE void fill(Rows<const T, Index> rows, Index top) {
    EACH(i, (ROWS * UNITS + THREADS - 1) / THREADS) {
      const bool is_even = THREADS % UNITS == 0;
      const int number = i * THREADS + threadIdx.x;
      const int row = is_even ? i * (THREADS / UNITS) + threadIdx.x / UNITS : number / UNITS;
      const int unit = (is_even ? threadIdx.x : number) % UNITS;
      if (ROWS * UNITS % THREADS == 0 || row < ROWS) {
        ptx::copy_async(at(row, unit), rows.first + (top + row) * rows.pitch + unit * 8, top + row < rows.count ? 16 : 0);
      }
    }
  }

  // The warp's rows as a left operand.
  TW_INLINE void fragments(unsigned (&left)[WIDTH / 16][4]) {
    const int lane = threadIdx.x % 32;
    EACH(k, WIDTH / 16) ptx::load_matrices(left[k], at(threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16));
  }

  // The same as the left operand of many products. wgmma reads it where it lies: held in
  // registers across a loop, it is overwritten by ptxas (12.9 and 13.0).
  struct Left {
#ifdef TW_HOPPER
    static constexpr int SLAB_UNITS = SLAB / 8;
    u64 description;
    TW_INLINE void take(HeadTile& tile) { description = ptx::describe(tile.elements + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 64, 2 * SLAB); }
#else
    unsigned registers[WIDTH / 16][4];
    TW_INLINE void take(HeadTile& tile) { tile.fragments(registers); }
#endif
  };

  // Writes the warp's result, times a factor for each of a thread's two rows, by way of its own rows here.
  template <class Index>
  TW_INLINE void deliver(const float (&sums)[UNITS][4], float upper, float lower, Rows<T, Index> rows, Index top) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    __syncwarp();
    EACH(j, UNITS) EACH(half, 2) {
      const float factor = half ? lower : upper;
      ((unsigned*)at(first + lane / 4 + 8 * half, j))[lane % 4] = pair_of<T>(sums[j][2 * half] * factor, sums[j][2 * half + 1] * factor);
    }
    __syncwarp();
    EACH(i, UNITS / 2) {
      const int row = first + (i * 32 + lane) / UNITS, unit = (i * 32 + lane) % UNITS;
      if (top + row < rows.count) *(uint4*)(rows.first + (top + row) * rows.pitch + unit * 8) = *(uint4*)at(row, unit);
    }
  }

  // Starts sums = left x this^T.
  template <class Other>
  TW_INLINE void score(float (&sums)[ROWS / 8][4], const Other& left) {
#ifdef TW_HOPPER
    const u64 own = ptx::describe(elements, 2 * SLAB);
    ptx::begin_products();
    EACH(k, WIDTH / 16) {
      const u64 a = left.description + k / 4 * Other::SLAB_UNITS + k % 4 * 2, b = own + k / 4 * (SLAB / 8) + k % 4 * 2;
      ptx::Wgmma<T, ROWS>::template add<true, true>(sums, a, b, k > 0);
    }
    ptx::commit_products();
#else
    const int lane = threadIdx.x % 32;
    EACH(j, ROWS / 8) EACH(r, 4) sums[j][r] = 0;
    EACH(k, WIDTH / 16) EACH(j, ROWS / 16) {
      unsigned right[4];
      ptx::load_matrices(right, at(16 * j + lane % 16, 2 * k + lane / 16));
      EACH(half, 2) multiply(sums[2 * j + half], left.registers[k], right[half], right[half + 2]);
    }
#endif
  }

  // Starts sums += left x this.
  TW_INLINE void blend(float (&sums)[UNITS][4], const unsigned (&left)[ROWS / 16][4]) {
#ifdef TW_HOPPER
    const u64 own = ptx::describe(elements, 2 * SLAB);
    ptx::pin(sums);
    ptx::begin_products();
    EACH(k, ROWS / 16) ptx::Wgmma<T, WIDTH>::template add<false>(sums, left[k], own + k * 128, true);
    ptx::commit_products();
#else
    const int lane = threadIdx.x % 32;
    EACH(k, ROWS / 16) EACH(j, WIDTH / 16) {
      unsigned right[4];
      ptx::load_matrices_transposed(right, at(16 * k + lane % 16, 2 * j + lane / 16));
      EACH(half, 2) multiply(sums[2 * j + half], left[k], right[2 * half], right[2 * half + 1]);
    }
#endif
  }

  static TW_INLINE void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned low, unsigned high) {
    if constexpr (is_same<T, bf16>) ptx::mma_bf16(sums, left, low, high);
    else ptx::mma_f16(sums, left, low, high);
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

// Waits for the block's loads, but for the latest PENDING groups.
template <int PENDING>
TW_INLINE void await_tiles() {
  ptx::wait_copies<PENDING>();
#ifdef TW_HOPPER
  ptx::publish_shared();
#endif
  __syncthreads();
}

// A result as the left operand of the next product.
template <class T, int GROUPS>
TW_INLINE void as_left(unsigned (&left)[GROUPS / 2][4], const float (&sums)[GROUPS][4]) {
  EACH(j, GROUPS) EACH(half, 2) left[j / 2][j % 2 * 2 + half] = pair_of<T>(sums[j][2 * half], sums[j][2 * half + 1]);
}

// Reduces over the four threads that hold a row.
template <class Op>
TW_INLINE float over_row(float value) {
  value = Op::of(value, __shfl_xor_sync(~0u, value, 1));
  return Op::of(value, __shfl_xor_sync(~0u, value, 2));
}
