// What the skeletons with an epilogue share.
//
// An epilogue has LANES and SUMS, and these functions, where `group` counts vectors of LANES columns:
//   fetch(loads, first, step, end, group) starts to fill a zeroed Loads<ITEMS> for the rows
//     first + i * step that lie before `end`;
//   finish(loads, first, step, end, group, accumulator, sums) does those rows, asking
//     accumulator(number, i, values) for each;
//   partial_sums(number) is where a column sum's rows of partial sums go.
//
// A product that UNPACKS its right operand has these, where `group` counts runs along its lines:
//   fetch_codes(codes, first, step, end, group) starts to fill a Codes<ITEMS> for such lines;
//   unpack(codes, first, step, end, group, put) calls put(i, run) for each, with zeros beyond k;
//   prefetch_codes<ITEMS>(first, step, end, group) brings them into L2.
constexpr int RUN = 16;

// Starts copying a gathered operand's run, which is 16 bytes or one float, or else zeros.
template <int LENGTH, class T>
TW_INLINE void copy_run(T* shared, const T* global, bool exists) {
  if constexpr (LENGTH == 1) ptx::copy_word_async(shared, global, exists ? 4 : 0);
  else ptx::copy_async(shared, global, exists ? 16 : 0);
}

// The sizes of a batch of products.
template <class Index>
struct Sizes {
  Index batch, m, n, k;
  int splits;
};

struct TilePlace {
  int m, n, batch, split;
};

// Tiles go down a band of rows before they go right, so those in flight share operands in L2.
template <int BAND>
TW_INLINE TilePlace place_tile(int tile, int down, int across, int batches, bool is_reversed) {
  const int problem = quotient(tile, down * across), own = tile - problem * down * across;
  const int band = quotient(own, BAND * across), inside = own - band * BAND * across;
  const int height = least(BAND, down - band * BAND);
  const int m = band * BAND + remainder_of(inside, height), batch = remainder_of(problem, batches);
  return {is_reversed ? down - 1 - m : m, quotient(inside, height), is_reversed ? batches - 1 - batch : batch, quotient(problem, batches)};
}

// The first of `steps` that belongs to `split`.
TW_INLINE int first_step(int steps, int split, int splits) { return quotient<i64>((i64)steps * split, splits); }

// Which matrices a tile of a product reads, and for how many steps of DEPTH along k. In a batch, they are those
// of its own number. If the product is GROUPED by rows, a table names the right one or none. If by sums, a
// table gives it a stretch of the one k that all share, in blocks of `size.k`.
enum Grouping { UNGROUPED, BY_ROWS, BY_SUMS };

template <class Kernel, int DEPTH>
struct Reading {
  int a, b, steps;

  static TW_INLINE int steps_per_block(const Kernel& kernel) { return count_of(kernel.sizes().k, DEPTH); }

  static TW_INLINE Reading of(const Kernel& kernel, int batch, int steps) {
    if constexpr (Kernel::GROUPED == BY_ROWS) {
      const i64 owner = kernel.groups()[batch];
      return owner < kernel.matrices() ? Reading{batch, (int)greatest<i64>(owner, 0), steps} : Reading{batch, 0, 0};
    } else if constexpr (Kernel::GROUPED == BY_SUMS) {
      const int first = kernel.groups()[batch];
      return {first, first, ((int)kernel.groups()[batch + 1] - first) * steps};
    } else return {batch, batch, steps};
  }

  // The matrices that a step reads, and where along their k.
  struct Step { int a, b; typename Kernel::Index k; };

  TW_INLINE Step at(const Kernel& kernel, int step) const {
    const int block = Kernel::GROUPED == BY_SUMS ? quotient(step, steps_per_block(kernel)) : 0;
    return {a + block, b + block, (typename Kernel::Index)(step - block * steps_per_block(kernel)) * DEPTH};
  }

  // Where the right matrix's lines begin among those of an unpacked operand, and where they end.
  static TW_INLINE auto lines(const Kernel& kernel) { return Kernel::B_K_MAJOR ? kernel.sizes().n : kernel.sizes().k; }
  TW_INLINE auto first_line(const Kernel& kernel) const { return Kernel::GROUPED == BY_ROWS ? b * lines(kernel) : 0; }
  TW_INLINE auto end_line(const Kernel& kernel) const { return first_line(kernel) + lines(kernel); }
};

// Runs the epilogue over an f32 tile [PARTS][ROWS][PITCH] in shared memory, whose parts add up.
// Each further accumulator lies COLS further on. If each thread has one item, its loads may be FETCHED.
template <int THREADS, int ROWS, int COLS, int PITCH, int PARTS, bool FETCHED = false, class Epilogue, class Index>
TW_INLINE void finish_tile(const Epilogue& epilogue, float* tile, Index first_row, Index end_row, Index first_col, int partial,
                           const typename Epilogue::template Loads<1>* fetched = nullptr) {
  constexpr int LANES = Epilogue::LANES, WIDTH = COLS / LANES, STEP = THREADS / WIDTH;
  constexpr int PASSES = (ROWS + STEP - 1) / STEP, ITEMS = PASSES < 4 ? PASSES : 4;
  const int row = threadIdx.x / WIDTH, group = threadIdx.x % WIDTH;
  float sums[Epilogue::SUMS + 1][LANES] = {};
  end_row = least<Index>(end_row, first_row + ROWS);
  _Pragma("unroll 1") for (int top = row; top < ROWS; top += ITEMS * STEP) {
    const auto accumulator = [&](int number, int i, float (&values)[LANES]) {
      EACH(part, PARTS) {
        Pack<float, LANES> pack;
        pack.read(tile + (part * ROWS + top + i * STEP) * PITCH + number * COLS + group * LANES);
        EACH(l, LANES) values[l] = part == 0 ? pack[l] : values[l] + pack[l];
      }
    };
    typename Epilogue::template Loads<ITEMS> loads;
    if constexpr (FETCHED) loads = *fetched;
    else epilogue.fetch(loads, first_row + top, STEP, end_row, first_col / LANES + group);
    epilogue.finish(loads, first_row + top, STEP, end_row, first_col / LANES + group, accumulator, sums);
  }
  if constexpr (Epilogue::SUMS > 0) {
    EACH(s, Epilogue::SUMS) {
      __syncthreads();
      if (row < ROWS) packed<float>(sums[s]).write(tile + row * PITCH + group * LANES);
      __syncthreads();
      const int col = threadIdx.x;
      if (col >= COLS || first_col + col >= epilogue.sizes().n) continue;
      float sum = 0;
      for (int other = 0; other < least(STEP, ROWS); other++) sum += tile[other * PITCH + col];
      epilogue.partial_sums(s)[partial * epilogue.sizes().n + first_col + col] = sum;
    }
  }
}

// Brings this block's share of some bytes into L2.
TW_INLINE void prefetch_share(const void* first, int bytes, int block, int blocks) {
  const int share = count_of(count_of(bytes, 128), blocks) * 128, end = least(bytes, (block + 1) * share);
  for (int at = block * share + threadIdx.x * 128; at < end; at += blockDim.x * 128) ptx::prefetch_to_l2((const u8*)first + at);
}
