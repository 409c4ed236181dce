// A product of a few 16-bit rows with a quantised weight, whose time should be that of reading the codes.
//
// A block keeps its split of the left operand in shared memory. After that one barrier, each warp streams sixteen
// rows of the weight through its registers, and widens them two elements at a time. The weight is mma's left
// operand, so the other may have just eight rows.
//
// A lane has a cell of 64 neighbouring elements, and four lanes a span. That is not the order in which mma takes k,
// but it is the same for both operands.
constexpr int CELL = 64, SPAN = 4 * CELL;

// As `Scales` in the compiler.
enum ScaleKind { ROW_SCALES, HALF_SCALES, SIGNED_SCALES, SCALES_WITH_MINIMUM };

template <class T>
TW_INLINE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  if constexpr (is_same<T, bf16>) return ptx::fma_bf16(a, b, c);
  else return ptx::fma_f16(a, b, c);
}

template <class Kernel>
struct Cell {
  using T = typename Kernel::Element;
  static constexpr int BITS = Kernel::BITS, HIGH_BITS = BITS % 4, KIND = Kernel::SCALES;
  Pack<u8, BITS == 8 ? CELL : CELL / 2> codes;
  Pack<u8, HIGH_BITS == 2 ? 16 : 8> high;
  Pack<u8, 4> scales;
  Pack<f16, KIND == SCALES_WITH_MINIMUM ? 2 : 1> factors;

  TW_INLINE void read(const Kernel& kernel, typename Kernel::Index row, unsigned number) {
    codes.read((const u8*)kernel.codes(row) + number * codes.BYTES);
    if constexpr (HIGH_BITS > 0) high.read((const u8*)kernel.high(row) + number * high.BYTES);
    scales.read((const u8*)kernel.scales(row) + (KIND == ROW_SCALES ? 0 : 4 * number));
    if constexpr (KIND >= SIGNED_SCALES) factors.read((const f16*)kernel.factors(row) + number / 4 * (factors.BYTES / 2));
  }

  TW_INLINE float scale(int first) const {
    if constexpr (KIND == ROW_SCALES) return __uint_as_float(scales.words[0]);
    else if constexpr (KIND == HALF_SCALES) return ptx::f16_to_float(scales.words[0] >> first / 32 * 16);
    else if constexpr (KIND == SIGNED_SCALES) return widened(Pack<i8, 4>{{scales.words[0]}}, first / 16, 0, 8, 0) * factors[0];
    else return widened(scales, first / 32 * 2, 0, 8, 0) * factors[0];
  }

  // The four elements from `first`, as two pairs.
  TW_INLINE void widen(unsigned& earlier, unsigned& later, int first) const {
    const float step = scale(first);
    if constexpr (BITS == 8) {
      float values[4];
      EACH(l, 4) values[l] = widened(Pack<i8, 4>{{codes.words[first / 4]}}, l, 0, 8, 0) * step;
      earlier = pair_of<T>(values[0], values[1]), later = pair_of<T>(values[2], values[3]);
    } else {
      // With this byte above it, a code is a float that exceeds a power of two by as much.
      constexpr unsigned ABOVE = is_same<T, bf16> ? 0x43 : 0x64, ONES = (is_same<T, bf16> ? 0x3F80 : 0x3C00) * 0x10001u;
      constexpr unsigned LESS = (0x8000 | ABOVE << 8 | Kernel::OFFSET) * 0x10001u;
      unsigned four = codes.words[first / 32 * 4 + first / 4 % 4] >> first / 16 % 2 * 4 & 0x0F0F0F0F;
      if constexpr (HIGH_BITS > 0) {
        const unsigned word = high.words[first * HIGH_BITS / 32], place = first / 4 * HIGH_BITS % 8;
        four |= (place < 4 ? word << (4 - place) % 32 : word >> (place - 4) % 32) & (HIGH_BITS == 1 ? 0x10101010 : 0x30303030);
      }
      float least = -0.0f;
      if constexpr (KIND == SCALES_WITH_MINIMUM) least = widened(scales, first / 32 * 2 + 1, 0, 8, 0) * -factors[1];
      const unsigned steps = pair_of<T>(step, step), leasts = pair_of<T>(least, least);
      earlier = multiply_add_pairs<T>(multiply_add_pairs<T>(__byte_perm(four, ABOVE, 0x4140), ONES, LESS), steps, leasts);
      later = multiply_add_pairs<T>(multiply_add_pairs<T>(__byte_perm(four, ABOVE, 0x4342), ONES, LESS), steps, leasts);
    }
  }
};

template <class Kernel, class Begin>
TW_INLINE void quantised_product(const Kernel& kernel, int block, Begin begin) {
  using T = typename Kernel::Element;
  using Index = typename Kernel::Index;
  using Own = Cell<Kernel>;
  constexpr int M = Kernel::TILE_M, N = Kernel::TILE_N, HELD = Kernel::HELD_ROWS, AHEAD = Kernel::AHEAD;
  // The warps that have the same rows take turns at the split's spans.
  constexpr int SPANS = Kernel::SPANS, SHARERS = 8 / (N / 16), STEPS = (SPANS + SHARERS - 1) / SHARERS;
  // The paddings spread a fragment over all banks.
  constexpr int CELL_PITCH = CELL + 8, ROW_PITCH = (SPANS | 1) * 4 * CELL_PITCH;
  T* const left = (T*)ptx::dynamic_shared();

  const Sizes<Index> size = kernel.sizes();
  const TilePlace tile = place_tile<8>(block, count_of(size.m, M), count_of(size.n, N), 1, false);
  const Index top = (Index)tile.m * M, first = (Index)tile.n * N;
  const int warp = threadIdx.x / 32, member = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int sharer = warp % SHARERS, line = warp / SHARERS * 16 + member;
  const int start = tile.split * SPANS * 4, end = least<int>(start + SPANS * 4, size.k / CELL);

  // Rows beyond the weight repeat its last, and their results are dropped. Cells beyond the split have zero scales.
  const Index rows[2] = {least<Index>(first + line, size.n - 1), least<Index>(first + line + 8, size.n - 1)};
  const auto cell_at = [&](int step) { return start + (step * SHARERS + sharer) * 4 + quarter; };
  Own cells[AHEAD][2];
  const auto read = [&](Own (&pair)[2], int step) {
    EACH(r, 2) {
      pair[r].scales = {};
      if (cell_at(step) < end) pair[r].read(kernel, rows[r], cell_at(step));
    }
  };
  // Weights start on their way while the kernel before is still running.
  EACH(slot, AHEAD) read(cells[slot], slot);
  begin();

  constexpr int RUNS = SPANS * SPAN / 8;
  for (int number = threadIdx.x; number < least<Index>(size.m - top, M) * RUNS; number += 256) {
    const int row = number / RUNS, run = number % RUNS;
    const bool exists = start + run / 8 < end;
    const T* const from = kernel.a() + (top + row) * kernel.a_pitch() + (exists ? start * CELL + run * 8 : 0);
    ptx::copy_async(left + row * ROW_PITCH + run / 8 * CELL_PITCH + run % 8 * 8, from, exists ? 16 : 0);
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
  __syncthreads();

  // Lines of the left operand that were not copied give results that are dropped.
  float sums[M / 8][4] = {};
  _Pragma("unroll 1") for (int done = 0; done < STEPS; done += AHEAD) {
    EACH(slot, AHEAD) {
      const int span = (done + slot) * SHARERS + sharer;
      if (SPANS % (SHARERS * AHEAD) != 0 && span >= SPANS) break;
      EACH(eighth, 8) {
        unsigned weights[2][4];
        EACH(half, 2) EACH(r, 2) cells[slot][r].widen(weights[half][r], weights[half][r + 2], 8 * eighth + 4 * half);
        EACH(j, M / 8) {
          Pack<T, 8> run;
          run.read(left + least(8 * j + member, HELD - 1) * ROW_PITCH + (4 * span + quarter) * CELL_PITCH + 8 * eighth);
          EACH(half, 2) {
            mma<T>(sums[j], weights[half], run.words[2 * half], run.words[2 * half + 1]);
          }
        }
      }
      if (STEPS > AHEAD) read(cells[slot], done + slot + AHEAD);
    }
  }

  constexpr int PITCH = N + 4;
  float* const result = (float*)ptx::dynamic_shared();
  __syncthreads();
  EACH(j, M / 8) EACH(r, 4) result[(sharer * M + 8 * j + 2 * quarter + r % 2) * PITCH + line + r / 2 * 8] = sums[j][r];
  __syncthreads();
  const Index base = tile.split * size.m;
  finish_tile<256, M, N, PITCH, SHARERS>(kernel, result, base + top, base + size.m, first, 0);
}
