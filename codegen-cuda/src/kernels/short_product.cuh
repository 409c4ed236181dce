// A product so small that its time is latency. The warps divide its depth, and each loads its own
// operands straight into fragments, so the loop has no shared memory and no barrier.
//
// A chunk is 64 bytes of k, of which each of four lanes holds 16. That is not the order in which mma
// takes k, but it is the same for both operands.

// A lane's part of a chunk of ROWS lines: four words for each eight lines.
template <class T, int ROWS, bool K_MAJOR>
struct Chunk {
  static constexpr int VECTOR = 16 / sizeof(T), GROUPS = ROWS / 8, LOADS = K_MAJOR ? GROUPS : VECTOR;
  Pack<T, K_MAJOR ? VECTOR : GROUPS> packs[LOADS];

  // Which line is this member of this group of eight. Where lines are adjacent, so are a lane's.
  static TW_INLINE int line(int group, int member) { return K_MAJOR ? group * 8 + member : member * GROUPS + group; }

  // `starts` are where the lane's lines begin. From `end` on it reads zeros.
  template <class Index>
  TW_INLINE void read(const T* const (&starts)[GROUPS], Index pitch, Index k, Index end) {
    EACH(i, LOADS) {
      packs[i] = {};
      if (k < end) packs[i].read(K_MAJOR ? starts[i % GROUPS] + k : starts[0] + (k + i) * pitch);
    }
  }

  // An f32 as a tf32 that is never an infinity for a finite number, and the tf32 of what that leaves.
  TW_INLINE void split(int group, int number, unsigned& high, unsigned& low) const {
    const float x = K_MAJOR ? packs[group][number] : packs[number][group];
    high = (fabsf(x) < 3.4e38f ? __float_as_uint(x) + 0x1000 : __float_as_uint(x + 0.f)) & ~0x1FFFu;
    low = __float_as_uint(x - __uint_as_float(high)) & ~0x1FFFu;
  }

  TW_INLINE unsigned word(int group, int number) const {
    if constexpr (sizeof(T) == 4) return ptx::round_to_tf32(K_MAJOR ? packs[group][number] : packs[number][group]);
    else if constexpr (K_MAJOR) return packs[group].words[number];
    else return __byte_perm(packs[2 * number].words[group / 2], packs[2 * number + 1].words[group / 2], group % 2 ? 0x7632 : 0x5410);
  }
};

// Adds one of a chunk's two steps to a warp's sums.
template <class T, int DOWN, int ACROSS, class Left, class Right>
TW_INLINE void multiply_chunks(float (&sums)[DOWN][ACROSS][4], const Left& left, const Right& right, int step) {
  unsigned a[DOWN][4];
  EACH(i, DOWN) EACH(r, 4) a[i][r] = left.word(2 * i + r % 2, 2 * step + r / 2);
  EACH(j, ACROSS) {
    const unsigned first = right.word(j, 2 * step), second = right.word(j, 2 * step + 1);
    EACH(i, DOWN) {
      mma<T>(sums[i][j], a[i], first, second);
    }
  }
}

// The same for f32, as three tf32 products. Tensor cores truncate their sums, so the leading product
// is added apart. The corrections are too small for that to matter.
template <int DOWN, int ACROSS, class Left, class Right>
TW_INLINE void multiply_exactly(float (&sums)[DOWN][ACROSS][4], float (&corrections)[DOWN][ACROSS][4], const Left& left, const Right& right, int step) {
  unsigned a[DOWN][4], low_a[DOWN][4];
  EACH(i, DOWN) EACH(r, 4) left.split(2 * i + r % 2, 2 * step + r / 2, a[i][r], low_a[i][r]);
  EACH(j, ACROSS) {
    unsigned b[2], low_b[2];
    EACH(r, 2) right.split(j, 2 * step + r, b[r], low_b[r]);
    EACH(i, DOWN) {
      float leading[4] = {};
      ptx::mma_tf32(leading, a[i], b[0], b[1]);
      ptx::mma_tf32(corrections[i][j], low_a[i], b[0], b[1]);
      ptx::mma_tf32(corrections[i][j], a[i], low_b[0], low_b[1]);
      EACH(r, 4) sums[i][j][r] += leading[r];
    }
  }
}

// Products that share their left operand take equal shares of the tile's columns.
template <class Kernel, class Begin>
TW_INLINE void short_product(const Kernel& kernel, int block, Begin begin) {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  constexpr int M = Kernel::TILE_M, N = Kernel::TILE_N, COLS = N / Kernel::SHARES, AHEAD = Kernel::AHEAD;
  constexpr int WARPS = 8, VECTOR = 16 / sizeof(T), DEPTH = 4 * VECTOR;
  using Left = Chunk<T, M, true>;
  using Right = Chunk<T, N, Kernel::B_K_MAJOR>;

  const Sizes<Index> size = kernel.sizes();
  const TilePlace tile = place_tile<8>(block, count_of(size.m, M), count_of(size.n, COLS), size.batch, false);
  const Index top = (Index)tile.m * M, left = (Index)tile.n * COLS;
  const int warp = threadIdx.x / 32, member = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int chunks = count_of(count_of(size.k, DEPTH), size.splits * WARPS);
  const Index start = (Index)(tile.split * WARPS + warp) * chunks * DEPTH;
  const Index first = start + quarter * VECTOR, end = least<Index>(size.k, start + chunks * DEPTH);

  // Lines beyond the matrices repeat the last ones, and their results are dropped.
  const T *a[Left::GROUPS], *b[Right::GROUPS];
  EACH(group, Left::GROUPS) a[group] = kernel.a(tile.batch) + least<Index>(top + Left::line(group, member), size.m - 1) * kernel.a_pitch();
  EACH(group, Right::GROUPS) {
    const int line = Right::line(group, member);
    const Index col = least<Index>(left + line % COLS, size.n - (Kernel::B_K_MAJOR ? 1 : Right::GROUPS));
    b[group] = kernel.b(tile.batch, line / COLS) + col * (Kernel::B_K_MAJOR ? kernel.b_pitch() : 1);
  }

  Left lefts[AHEAD];
  Right rights[AHEAD];
  if constexpr (!Kernel::LOADS_EARLY) begin();
  EACH(slot, AHEAD) rights[slot].read(b, kernel.b_pitch(), first + slot * DEPTH, end);
  if constexpr (Kernel::LOADS_EARLY) begin();
  EACH(slot, AHEAD) lefts[slot].read(a, kernel.a_pitch(), first + slot * DEPTH, end);
  constexpr int WIDTH = COLS / Kernel::LANES;
  const Index base = (tile.split * size.batch + tile.batch) * size.m;
  typename Kernel::template Loads<1> loads;
  kernel.fetch(loads, base + top + threadIdx.x / WIDTH, 0, base + least<Index>(size.m, top + M), left / Kernel::LANES + threadIdx.x % WIDTH);

  float sums[M / 16][N / 8][4] = {}, corrections[M / 16][N / 8][4] = {};
  _Pragma("unroll 1") for (int done = 0; done < chunks; done += AHEAD) {
    EACH(slot, AHEAD) {
      EACH(step, 2) {
        if constexpr (Kernel::IS_EXACT) multiply_exactly(sums, corrections, lefts[slot], rights[slot], step);
        else multiply_chunks<T>(sums, lefts[slot], rights[slot], step);
      }
      if constexpr (Kernel::RELOADS) {
        rights[slot].read(b, kernel.b_pitch(), first + (done + AHEAD + slot) * DEPTH, end);
        lefts[slot].read(a, kernel.a_pitch(), first + (done + AHEAD + slot) * DEPTH, end);
      }
    }
    if constexpr (!Kernel::RELOADS) break;
  }

  constexpr int PITCH = N + 4;
  float* result = (float*)ptx::dynamic_shared();
  EACH(i, M / 16) EACH(j, N / 8) EACH(r, 4) {
    // An infinite operand's correction is NaN.
    if (Kernel::IS_EXACT && fabsf(sums[i][j][r]) < TW_INFINITY) sums[i][j][r] += corrections[i][j][r];
    result[(warp * M + 16 * i + r / 2 * 8 + member) * PITCH + Right::line(j, 2 * quarter + r % 2)] = sums[i][j][r];
  }
  __syncthreads();
  finish_tile<32 * WARPS, M, COLS, PITCH, WARPS, true>(kernel, result, base + top, base + size.m, left, tile.m, &loads);
}
