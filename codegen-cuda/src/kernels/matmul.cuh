// The portable matrix product: cp.async into a ring of padded tiles, then mma.sync, or plain
// multiply-adds for exact f32.

// ROWS of an operand's m or n by DEPTH of its k. K_MAJOR says that k is the contiguous axis.
template <class T, int ROWS, int DEPTH, bool K_MAJOR>
struct OperandTile {
  static constexpr int VECTOR = 16 / sizeof(T);
  static constexpr int LINES = K_MAJOR ? ROWS : DEPTH, LENGTH = K_MAJOR ? DEPTH : ROWS;
  // The padding spreads a fragment over all banks.
  static constexpr int PITCH = LENGTH + (K_MAJOR ? VECTOR : 8);
  T elements[LINES * PITCH];

  TW_INLINE const T* at(int row, int k) const { return elements + (K_MAJOR ? row * PITCH + k : k * PITCH + row); }

  // Starts loading one of SHARES equal ranges of rows, from (row, k) of a matrix that ends at
  // (rows, depth). Beyond that lie zeros.
  template <int THREADS, int SHARES, class Index>
  TW_INLINE void fill(int share, const T* matrix, Index pitch, Index row, Index k, Index rows, Index depth) {
    constexpr int PER_LINE = LENGTH / VECTOR / (K_MAJOR ? 1 : SHARES), COUNT = LINES * LENGTH / VECTOR / SHARES;
    T* first = elements + share * (ROWS / SHARES) * (K_MAJOR ? PITCH : 1);
    EACH(i, (COUNT + THREADS - 1) / THREADS) {
      const int number = i * THREADS + threadIdx.x, line = number / PER_LINE, along = number % PER_LINE * VECTOR;
      const Index outer = (K_MAJOR ? row : k) + line, inner = (K_MAJOR ? k : row) + along;
      const Index left = outer < (K_MAJOR ? rows : depth) ? (K_MAJOR ? depth : rows) - inner : 0;
      const int count = greatest<Index>(least<Index>(left, VECTOR), 0);
      if (COUNT % THREADS == 0 || number < COUNT) {
        ptx::copy_async(first + line * PITCH + along, count ? matrix + outer * pitch + inner : matrix, count * sizeof(T));
      }
    }
  }

  // The same for a left operand that the kernel locates run by run.
  template <int THREADS, class Kernel, class Index>
  TW_INLINE void gather(const Kernel& kernel, int batch, Index row, Index k, Index rows, Index depth) {
    constexpr int RUN = Kernel::A_RUN, PER_LINE = LENGTH / RUN, COUNT = LINES * PER_LINE / THREADS;
    static_assert(THREADS % PER_LINE == 0 && LINES * PER_LINE % THREADS == 0, "each thread has one run of some lines");
    const Index run = (K_MAJOR ? k : row) / RUN + threadIdx.x % PER_LINE;
    EACH(i, COUNT) {
      const int line = i * (THREADS / PER_LINE) + threadIdx.x / PER_LINE;
      const Index outer = (K_MAJOR ? row : k) + line;
      const bool exists = outer < (K_MAJOR ? rows : depth) && run * RUN < (K_MAJOR ? depth : rows) && kernel.a_holds(batch, outer, run);
      copy_run<RUN>(elements + line * PITCH + threadIdx.x % PER_LINE * RUN, kernel.a_run(batch, outer, run), exists);
    }
  }

  // 16 rows by one mma step, as the registers (row, k), (row + 8, k), (row, k'), (row + 8, k').
  TW_INLINE void fragment(unsigned (&r)[4], int row, int k) const {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 4) {
      EACH(j, 4) r[j] = ptx::round_to_tf32(*at(row + lane / 4 + j % 2 * 8, k + lane % 4 + j / 2 * 4));
    } else if constexpr (K_MAJOR) {
      ptx::load_matrices(r, at(row + lane % 16, k + lane / 16 * 8));
    } else {
      ptx::load_matrices_transposed(r, at(row + (lane & 8), k + lane % 8 + lane / 16 * 8));
    }
  }
};

// Computes a right operand's tiles, a run for each thread, from loads that it began a step before.
template <class Kernel, class Tile, bool = Kernel::UNPACKS>
struct Unpacker {
  typename Kernel::Index first_line, end_line;
};

template <class Kernel, class Tile>
struct Unpacker<Kernel, Tile, true> {
  using Index = typename Kernel::Index;
  static constexpr int WIDTH = Tile::LENGTH / RUN;
  static constexpr bool K_MAJOR = Kernel::B_K_MAJOR;
  Index first_line, end_line;
  typename Kernel::template Codes<1> codes;

  TW_INLINE Index line(Index row, Index k) const { return first_line + (K_MAJOR ? row : k) + threadIdx.x / WIDTH; }
  static TW_INLINE Index group(Index row, Index k) { return (K_MAJOR ? k : row) / RUN + threadIdx.x % WIDTH; }

  TW_INLINE void fetch(const Kernel& kernel, Index row, Index k) {
    if (threadIdx.x < Tile::LINES * WIDTH) kernel.fetch_codes(codes, line(row, k), 0, end_line, group(row, k));
  }

  TW_INLINE void fill(const Kernel& kernel, Tile& tile, Index row, Index k) {
    if (threadIdx.x >= Tile::LINES * WIDTH) return;
    kernel.unpack(codes, line(row, k), 0, end_line, group(row, k), [&](int, Pack<typename Kernel::Element, RUN> run) {
      run.write(tile.elements + threadIdx.x / WIDTH * Tile::PITCH + threadIdx.x % WIDTH * RUN);
    });
    fetch(kernel, row, k + Kernel::TILE_K);
  }
};

// Adds one step of k to a warp's accumulators, which are laid out as mma lays them out.
template <class T, bool TF32, int DOWN, int ACROSS, class A, class B>
TW_INLINE void multiply_step(float (&sums)[DOWN][ACROSS][4], const A& a, const B& b, int row, int col, int k) {
  if constexpr (is_same<T, float> && !TF32) {
    const int lane = threadIdx.x % 32;
    EACH(step, 8) EACH(i, DOWN) EACH(j, ACROSS) EACH(r, 4) {
      const float left = *a.at(row + 16 * i + lane / 4 + r / 2 * 8, k + step);
      sums[i][j][r] = fmaf(left, *b.at(col + 8 * j + lane % 4 * 2 + r % 2, k + step), sums[i][j][r]);
    }
  } else {
    unsigned left[DOWN][4], right[ACROSS / 2][4];
    EACH(i, DOWN) a.fragment(left[i], row + 16 * i, k);
    EACH(j, ACROSS / 2) b.fragment(right[j], col + 16 * j, k);
    EACH(i, DOWN) EACH(j, ACROSS) {
      const unsigned low = right[j / 2][j % 2], high = right[j / 2][j % 2 + 2];
      mma<T>(sums[i][j], left[i], low, high);
    }
  }
}

// One tile of the product. The warps divide its rows, its columns and its depth. Products that share
// their left operand take equal shares of the columns.
template <class Kernel, class Begin>
TW_INLINE void matmul(const Kernel& kernel, int block, Begin begin) {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  constexpr int M = Kernel::TILE_M, N = Kernel::TILE_N, K = Kernel::TILE_K, STAGES = Kernel::STAGES;
  constexpr int WARPS_M = Kernel::WARPS_M, WARPS_N = Kernel::WARPS_N, WARPS_K = Kernel::WARPS_K;
  constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K, MMA_K = 32 / sizeof(T);
  constexpr int ACCUMULATORS = Kernel::ACCUMULATORS, SHARES = ACCUMULATORS == 3 ? 4 : ACCUMULATORS, COLS = N / SHARES;
  struct Stage {
    OperandTile<T, M, K, Kernel::A_K_MAJOR> a;
    OperandTile<T, N, K, Kernel::B_K_MAJOR> b;
  };
  Stage* stages = (Stage*)ptx::dynamic_shared();

  const Sizes<Index> size = kernel.sizes();
  const TilePlace tile = place_tile<8>(block, count_of(size.m, M), count_of(size.n, COLS), size.batch, kernel.is_reversed);
  // The table of groups comes from an earlier kernel.
  if constexpr (Kernel::GROUPED) begin();
  const auto reading = Reading<Kernel, K>::of(kernel, tile.batch, count_of(size.k, K));
  const int first = first_step(reading.steps, tile.split, size.splits);
  const int steps = first_step(reading.steps, tile.split + 1, size.splits) - first;
  const Index top = (Index)tile.m * M, left = (Index)tile.n * COLS;
  Unpacker<Kernel, decltype(Stage::b)> unpacker{reading.first_line(kernel), reading.end_line(kernel)};
  static_assert(!Kernel::UNPACKS || N * K <= THREADS * RUN, "a thread unpacks one run");
  const auto fetch_right = [&](int step) {
    const auto from = reading.at(kernel, first + step);
    if constexpr (Kernel::UNPACKS) unpacker.fill(kernel, stages[step % STAGES].b, left, from.k);
    else {
      EACH(share, SHARES) {
        const T* b = share ? kernel.paired(share - 1) : kernel.b(from.b);
        stages[step % STAGES].b.template fill<THREADS, SHARES, Index>(share, b, kernel.b_pitch(), left, from.k, share < ACCUMULATORS ? size.n : 0, size.k);
      }
    }
  };
  // Weights need not wait for the kernel before.
  const int early = Kernel::LOADS_EARLY ? least(steps, STAGES - 1) : 0;
  for (int step = 0; step < early; step++) fetch_right(step);
  if constexpr (!Kernel::GROUPED) begin();

  if constexpr (Kernel::UNPACKS) unpacker.fetch(kernel, left, (Index)first * K);
  const auto fetch = [&](int step) {
    if (step < steps) {
      Stage& stage = stages[step % STAGES];
      const auto from = reading.at(kernel, first + step);
      if constexpr (Kernel::GATHERS) stage.a.template gather<THREADS>(kernel, tile.batch, top, from.k, size.m, size.k);
      else stage.a.template fill<THREADS, 1, Index>(0, kernel.a(from.a), kernel.a_pitch(), top, from.k, size.m, size.k);
      if (step >= early) fetch_right(step);
    }
    ptx::commit_copies();
  };

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = warp / (WARPS_M * WARPS_N);
  const int row = warp % WARPS_M * (M / WARPS_M), col = warp / WARPS_M % WARPS_N * (N / WARPS_N);
  float sums[M / WARPS_M / 16][N / WARPS_N / 8][4] = {};
  for (int step = 0; step < STAGES - 1; step++) fetch(step);
  // A small tile is mostly latency, and has the registers to load for its epilogue meanwhile.
  constexpr int WIDTH = COLS / Kernel::LANES;
  constexpr bool IS_SMALL = M * WIDTH <= THREADS;
  const Index base = (tile.split * size.batch + tile.batch) * size.m;
  typename Kernel::template Loads<1> loads;
  if constexpr (IS_SMALL) kernel.fetch(loads, base + top + threadIdx.x / WIDTH, 0, base + least<Index>(size.m, top + M), left / Kernel::LANES + threadIdx.x % WIDTH);
  _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
    ptx::wait_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    const Stage& stage = stages[step % STAGES];
    EACH(k, K / MMA_K / WARPS_K) multiply_step<T, Kernel::TF32>(sums, stage.a, stage.b, row, col, (k * WARPS_K + part) * MMA_K);
  }

  constexpr int PITCH = N + 8;
  float* result = (float*)ptx::dynamic_shared();
  __syncthreads();
  EACH(i, M / WARPS_M / 16) EACH(j, N / WARPS_N / 8) EACH(half, 2) {
    float* pair = result + (part * M + row + 16 * i + 8 * half + lane / 4) * PITCH + col + 8 * j + lane % 4 * 2;
    *(float2*)pair = make_float2(sums[i][j][2 * half], sums[i][j][2 * half + 1]);
  }
  __syncthreads();
  finish_tile<THREADS, M, COLS, PITCH, WARPS_K, IS_SMALL>(kernel, result, base + top, base + size.m, left, tile.m, &loads);
}
