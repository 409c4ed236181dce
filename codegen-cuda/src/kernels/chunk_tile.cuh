// The tiles and products that linear attention is made of. Unlike attention's, any result may be the left
// operand of any product, so f32 columns keep their order.
constexpr int CHUNK = 64;

// The thread's row of its warpgroup's result, or with `half` the one eight below it.
TW_INLINE int chunk_row(int half) { return (unsigned)own_row(half) % CHUNK; }

// A barrier after which products may read what any thread has put in shared memory.
TW_INLINE void share_tiles() {
#ifdef TW_HOPPER
  ptx::publish_shared();
#endif
  __syncthreads();
}

// Some rows and columns of a matrix in device memory.
template <class T>
struct Window {
  T* first;
  i64 pitch;
  int rows, cols;

  // Writes a warpgroup's result. Neighbours swap pairs of halves first, so that rows go out in whole sectors.
  template <int GROUPS>
  TW_INLINE void put(const float (&sums)[GROUPS][4]) const {
    EACH(half, 2) {
      T* const row = first + chunk_row(half) * pitch;
      const bool exists = chunk_row(half) < rows;
      if constexpr (is_half<T>) {
        const bool is_odd = threadIdx.x % 2;
        EACH(i, GROUPS / 2) {
          unsigned pairs[2];
          EACH(j, 2) pairs[j] = pair_of<T>(sums[2 * i + j][2 * half], sums[2 * i + j][2 * half + 1]);
          const unsigned other = __shfl_xor_sync(~0u, is_odd ? pairs[0] : pairs[1], 1);
          const int col = 16 * i + 8 * is_odd + threadIdx.x % 4 / 2 * 4;
          if (exists && col < cols) *(uint2*)(row + col) = is_odd ? make_uint2(other, pairs[1]) : make_uint2(pairs[0], other);
        }
      } else {
        EACH(j, GROUPS) if (exists && own_col(j, 0) < cols) *(float2*)(row + own_col(j, 0)) = make_float2(sums[j][2 * half], sums[j][2 * half + 1]);
      }
    }
  }
};

// Which of a square right operand's blocks are not zeros.
enum Filled { WHOLE, LOWER };

template <class T, int WIDTH, bool EXACT>
struct ChunkTile : HeadTile<T, CHUNK, WIDTH, EXACT> {
  using Base = HeadTile<T, CHUNK, WIDTH, EXACT>;
  static constexpr int LANES = Base::LANES, PADDED = Base::PADDED, GROUPS = Base::GROUPS;
  // How many columns of a left operand one instruction takes.
  static constexpr int DEPTH = 2 * LANES;
  using Fragment = unsigned[4];
  using Wide = float[GROUPS][4];
  using Square = float[CHUNK / 8][4];

  TW_INLINE T* element(unsigned row, unsigned col) { return this->at(row, col / LANES) + col % LANES; }

  // The elements at a thread's two neighbouring columns of a result.
  TW_INLINE Pack<T, 2> pair(int j, int half) {
    Pack<T, 2> both;
    both.read(element(chunk_row(half), own_col(j, 0)));
    return both;
  }

  // Starts loading the window, with zeros around it.
  template <int THREADS>
  TW_INLINE void load(Window<const T> from) {
    EACH(i, (CHUNK * PADDED + THREADS - 1) / THREADS) {
      constexpr bool IS_EVEN = THREADS % PADDED == 0;
      const unsigned number = i * THREADS + threadIdx.x;
      const int row = IS_EVEN ? i * (THREADS / PADDED) + threadIdx.x / PADDED : number / PADDED, unit = (IS_EVEN ? threadIdx.x : number) % PADDED;
      const bool exists = row < from.rows && unit * LANES < from.cols;
      if (CHUNK * PADDED % THREADS == 0 || row < CHUNK) ptx::copy_async(this->at(row, unit), from.first + row * from.pitch + unit * LANES, exists ? 16 : 0);
    }
  }

  // A left operand is a result in registers, or the warp's rows of a tile. An f32 instruction takes its eight
  // columns in the order that a thread has them: the even ones and then the odd.
  template <int COUNT>
  static TW_INLINE void take(Fragment& left, const float (&sums)[COUNT][4], int step) {
    EACH(half, 2) EACH(i, 2) {
      if constexpr (is_half<T>) left[2 * i + half] = pair_of<T>(sums[2 * step + i][2 * half], sums[2 * step + i][2 * half + 1]);
      else left[2 * i + half] = __float_as_uint(sums[step][2 * half + i]);
    }
  }

  template <int OTHER>
  static TW_INLINE void take(Fragment& left, ChunkTile<T, OTHER, EXACT>& tile, int step) {
    if constexpr (is_half<T>) ptx::load_matrices(left, tile.at(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16));
    else {
      EACH(half, 2) EACH(i, 2) left[2 * i + half] = tile.pair(step, half).words[i];
    }
  }

  // Calls `visit(step, fragment)` for each step along a left operand. In f32 they stay a loop, which would
  // otherwise take minutes to compile; so a result's fragments wait in local memory.
  template <int STEPS, int COUNT, class Visit>
  static TW_INLINE void each_step(const float (&left)[COUNT][4], Visit visit) {
    alignas(16) Fragment fragments[STEPS];
    if constexpr (is_half<T>) {
      EACH(k, STEPS) take(fragments[k], left, k), visit(k, fragments[k]);
    } else {
      EACH(k, STEPS) take(fragments[k], left, k);
      _Pragma("unroll 1") for (int k = 0; k < STEPS; k++) visit(k, fragments[k]);
    }
  }

  template <int STEPS, int OTHER, class Visit>
  static TW_INLINE void each_step(ChunkTile<T, OTHER, EXACT>& left, Visit visit) {
    constexpr int UNROLLED = is_half<T> ? STEPS : 1;
    _Pragma("unroll UNROLLED") for (int k = 0; k < STEPS; k++) {
      Fragment fragment;
      take(fragment, left, k);
      visit(k, fragment);
    }
  }

#ifdef TW_HOPPER
  // Describes the columns that one instruction takes of a left operand, or of a transposed right one.
  TW_INLINE u64 columns(int step) { return ptx::describe(this->elements, 2 * Base::SLAB) + step / 4 * (Base::SLAB / 8) + step % 4 * 2; }

  template <bool IS_TRANSPOSED>
  TW_INLINE u64 as_right(int step) { return IS_TRANSPOSED ? columns(step) : columns(0) + step * 128; }

  template <bool IS_TRANSPOSED, int STEPS, int COUNT, int OTHER>
  TW_INLINE void start(float (&sums)[COUNT][4], const float (&left)[OTHER][4]) {
    Fragment fragments[STEPS];
    EACH(k, STEPS) take(fragments[k], left, k);
    ptx::pin(sums);
    EACH(k, STEPS) EACH(r, 4) asm volatile("" : "+r"(fragments[k][r]));
    ptx::begin_products();
    EACH(k, STEPS) ptx::Wgmma<T, 8 * COUNT>::template add<IS_TRANSPOSED>(sums, fragments[k], as_right<IS_TRANSPOSED>(k), true);
    ptx::commit_products();
  }

  template <bool IS_TRANSPOSED, int STEPS, int COUNT, int OTHER>
  TW_INLINE void start(float (&sums)[COUNT][4], ChunkTile<T, OTHER, EXACT>& left) {
    ptx::pin(sums);
    ptx::begin_products();
    EACH(k, STEPS) ptx::Wgmma<T, 8 * COUNT>::template add<true, IS_TRANSPOSED>(sums, left.columns(k), as_right<IS_TRANSPOSED>(k), true);
    ptx::commit_products();
  }
#endif

  // Starts sums += left x this^T. It may leave out this's blocks of 16 rows before `first` and after `last`.
  template <Filled FILLED = WHOLE, class Left>
  TW_INLINE void add_scores(Square& sums, Left& left, int first = 0, int last = 3) {
#ifdef TW_HOPPER
    start<true, GROUPS / 2>(sums, left);
#else
    const int lane = threadIdx.x % 32;
    each_step<8 * GROUPS / DEPTH>(left, [&](int k, const Fragment& fragment) {
      EACH(j, CHUNK / 16) if (j >= first && j <= last && (FILLED == WHOLE || k * DEPTH / 16 <= j)) {
        if constexpr (is_half<T>) {
          Fragment right;
          ptx::load_matrices(right, this->at(16 * j + lane % 16, 2 * k + lane / 16));
          EACH(half, 2) multiply<T, EXACT>(sums[2 * j + half], fragment, right[half], right[half + 2]);
        } else {
          EACH(half, 2) {
            Pack<T, 2> right;
            right.read(element(16 * j + 8 * half + lane / 4, own_col(k, 0)));
            multiply<T, EXACT>(sums[2 * j + half], fragment, right.words[0], right.words[1]);
          }
        }
      }
    });
#endif
  }

  // Starts sums += left x this, likewise.
  template <Filled FILLED = WHOLE, class Left>
  TW_INLINE void add_blend(Wide& sums, Left& left, int first = 0, int last = 3) {
#ifdef TW_HOPPER
    start<false, CHUNK / 16>(sums, left);
#else
    const int lane = threadIdx.x % 32;
    each_step<CHUNK / DEPTH>(left, [&](int k, const Fragment& fragment) {
      if (k * DEPTH / 16 < first || k * DEPTH / 16 > last) return;
      EACH(j, GROUPS / 2) if (FILLED == WHOLE || j <= k * DEPTH / 16) {
        if constexpr (is_half<T>) {
          Fragment right;
          ptx::load_matrices_transposed(right, this->at(16 * k + lane % 16, 2 * j + lane / 16));
          EACH(half, 2) multiply<T, EXACT>(sums[2 * j + half], fragment, right[2 * half], right[2 * half + 1]);
        } else {
          EACH(half, 2) {
            const auto right = [&](int r) { return __float_as_uint(*element(own_col(k, r), 16 * j + 8 * half + lane / 4)); };
            multiply<T, EXACT>(sums[2 * j + half], fragment, right(0), right(1));
          }
        }
      }
    });
#endif
  }

  // The warp's 16 columns, as its rows of a result.
  TW_INLINE void read_transposed(Square& to) {
    if constexpr (is_half<T>) {
      EACH(i, CHUNK / 16) {
        Fragment words;
        ptx::load_matrices_transposed(words, own_columns(i));
        EACH(m, 4) EACH(r, 2) {
          Pack<T, 2> both;
          both.words[0] = words[m];
          to[2 * i + m / 2][m % 2 * 2 + r] = both[r];
        }
      }
    } else {
      EACH(j, CHUNK / 8) EACH(r, 4) to[j][r] = *element(own_col(j, r), chunk_row(r / 2));
    }
  }

  TW_INLINE void write_transposed(const Square& from) {
#ifdef TW_HOPPER
    EACH(i, CHUNK / 16) {
      Fragment words;
      take(words, from, i);
      ptx::store_matrices_transposed(own_columns(i), words);
    }
#else
    EACH(j, CHUNK / 8) EACH(r, 4) store(element(own_col(j, r), chunk_row(r / 2)), from[j][r]);
#endif
  }

  // The lane's row of the four matrices that hold the warp's columns in this block of 16 rows.
  TW_INLINE T* own_columns(int block) { return this->at(16 * block + threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8, threadIdx.x % 128 / 32 * 2 + threadIdx.x / 8 % 2); }
};

// Calls `visit(element, row, col)` for each of a thread's elements of a result.
template <int GROUPS, class Visit>
TW_INLINE void each_element(float (&sums)[GROUPS][4], Visit visit) {
  EACH(j, GROUPS) EACH(r, 4) visit(sums[j][r], chunk_row(r / 2), own_col(j, r));
}

// A chunk's running totals of log-decays, and its rates.
struct alignas(16) Gates {
  float decays[CHUNK], rates[CHUNK];

  // What is left from the chunk's start to a position, from there to its end, and from one position to another.
  TW_INLINE float since(int at) const { return exponential(decays[at]); }
  TW_INLINE float until(int at) const { return between(at, CHUNK - 1); }
  TW_INLINE float between(int from, int to) const { return exponential(decays[to] - decays[from]); }
};

// Where one head's chunk of each operand lies.
template <class Kernel>
struct ChunkPlace {
  static constexpr int HEADS = Kernel::HEADS, WIDTH = Kernel::WIDTH, VALUE_WIDTH = Kernel::VALUE_WIDTH;
  const Kernel& kernel;
  int batch, head, chunk;

  static TW_INLINE int chunks(const Kernel& kernel) { return count_of(kernel.length(), CHUNK); }
  TW_INLINE i64 number() const { return ((i64)batch * HEADS + head) * chunks(kernel) + chunk; }

  // The columns from `col` on, in a sequence whose heads each serve SERVED of ours.
  template <int COLS, int SERVED, class T>
  TW_INLINE Window<T> of_sequence(T* all, int col, int most) const {
    const i64 top = (i64)chunk * CHUNK, pitch = HEADS / SERVED * COLS;
    const int rows = least<i64>(kernel.length() - top, CHUNK);
    return {all + ((i64)batch * kernel.length() + top) * pitch + head / SERVED * COLS + col, pitch, rows, least(COLS - col, most)};
  }

  template <class T> TW_INLINE Window<T> keys(T* all, int col = 0, int cols = WIDTH) const { return of_sequence<WIDTH, HEADS / Kernel::KEY_HEADS>(all, col, cols); }
  template <class T> TW_INLINE Window<T> values(T* all, int col) const { return of_sequence<VALUE_WIDTH, 1>(all, col, CHUNK); }
  template <class T> TW_INLINE Window<T> square(T* all) const { return {all + number() * CHUNK * CHUNK, CHUNK, CHUNK, CHUNK}; }

  template <class T>
  static TW_INLINE Window<T> state(T* all, i64 number, int row, int col = 0, int cols = WIDTH) {
    return {all + (number * VALUE_WIDTH + row) * WIDTH + col, WIDTH, VALUE_WIDTH - row, cols};
  }

  TW_INLINE void load(Gates& gates) const {
    const int at = threadIdx.x % 16 * 4;
    if (threadIdx.x < 16) ptx::copy_async(gates.decays + at, kernel.decays() + number() * CHUNK + at, 16);
    if constexpr (Kernel::CORRECTS) {
      if (threadIdx.x / 16 == 1) ptx::copy_async(gates.rates + at, kernel.rates() + number() * CHUNK + at, 16);
    }
  }
};

// Does `count` steps in turn. With two stages, each one's operands load while the one before runs.
template <int STAGES, class Fetch, class Visit>
TW_INLINE void pipeline(int count, Fetch fetch, Visit visit) {
  static_assert(STAGES <= 2, "a step waits for every copy");
  if (STAGES == 2 && count > 0) fetch(0);
  _Pragma("unroll 1") for (int step = 0; step < count; step++) {
    if constexpr (STAGES == 1) __syncthreads(), fetch(step);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    share_tiles();
    if (STAGES == 2 && step + 1 < count) fetch(step + 1);
    visit(step);
  }
}
