// A block's threads as teams of SIZE, one for each row. ACROSS puts neighbouring threads on
// neighbouring rows.
template <int THREADS, int SIZE, bool ACROSS>
struct Team {
  static constexpr int ROWS = THREADS / SIZE;
  static TW_INLINE int row() { return ACROSS ? threadIdx.x % ROWS : threadIdx.x / SIZE; }
  static TW_INLINE int rank() { return ACROSS ? threadIdx.x / ROWS : threadIdx.x % SIZE; }

  // Gives every member the team's result, with the same bits.
  template <class Op, class T, int N>
  static TW_INLINE void reduce(T (&values)[N]) {
    constexpr int NEAREST = ACROSS ? ROWS : 1, SPAN = ACROSS ? THREADS : SIZE;
    _Pragma("unroll") for (int step = NEAREST; step < (SPAN < 32 ? SPAN : 32); step *= 2) {
      EACH(n, N) values[n] = Op::of(values[n], __shfl_xor_sync(~0u, values[n], step));
    }
    // What the team has loaded so far may be overwritten from here on.
    __syncwarp();
    constexpr int APART = NEAREST < 32 ? 32 : NEAREST;
    if constexpr (SPAN > APART) {
      T* shared = (T*)ptx::dynamic_shared();
      __syncthreads();
      EACH(n, N) shared[n * THREADS + threadIdx.x] = values[n];
      __syncthreads();
      EACH(n, N) {
        if constexpr (ACROSS) {
          values[n] = shared[n * THREADS + row()];
          EACH(other, SPAN / APART - 1) values[n] = Op::of(values[n], shared[n * THREADS + row() + (other + 1) * APART]);
        } else {
          // Each lane takes one warp's result, from a bank of its own.
          values[n] = shared[n * THREADS + row() * SIZE + threadIdx.x % (SIZE / 32) * 33];
          _Pragma("unroll") for (int step = 1; step < SIZE / 32; step *= 2) values[n] = Op::of(values[n], __shfl_xor_sync(~0u, values[n], step));
        }
      }
    }
  }

  // Adds up the teams' column sums into one row of partial sums.
  template <int ITEMS, int LANES>
  static TW_INLINE void store_partial(const float (&sums)[ITEMS][LANES], float* partial, int cols) {
    constexpr int PITCH = ITEMS * SIZE * LANES;
    float* shared = (float*)ptx::dynamic_shared();
    __syncthreads();
    EACH(i, ITEMS) packed<float>(sums[i]).write(shared + row() * PITCH + (i * SIZE + rank()) * LANES);
    __syncthreads();
    for (int col = threadIdx.x; col < cols; col += THREADS) {
      float sum = 0;
      for (int r = 0; r < ROWS; r++) sum += shared[r * PITCH + col];
      partial[col] = sum;
    }
  }
};

template <class T> TW_INLINE T* shared_at(int bytes) { return (T*)(ptx::dynamic_shared() + bytes); }

// This thread's column sums, in shared memory from `at` on, and zeroed.
template <int SUMS, int ITEMS, int LANES>
TW_INLINE auto& shared_sums(int at) {
  struct __align__(16) Sums { float all[SUMS][ITEMS][LANES]; };
  return (shared_at<Sums>(at)[threadIdx.x] = {}).all;
}

template <class T> TW_INLINE void assign(T& to, const T& from) { to = from; }
template <class T, int N> TW_INLINE void assign(T (&to)[N], const T (&from)[N]) { EACH(i, N) assign(to[i], from[i]); }

// A team's members each have the totals of one stretch of some lines, in the order of their ranks.
// Turns those into the carries that each stretch starts from, and moves `carries` past them all.
template <int THREADS, int SIZE, bool ACROSS, class Kernel, class T, int LINES, int N>
TW_INLINE void join_stretches(const Kernel& kernel, T (&totals)[LINES][N], T (&carries)[LINES][N]) {
  using Threads = Team<THREADS, SIZE, ACROSS>;
  constexpr int NEAREST = ACROSS ? Threads::ROWS : 1, ROOM = NEAREST < 32 ? 32 / NEAREST : 1;
  // How many members a warp has, and how many warps have some.
  constexpr int MEMBERS = SIZE < ROOM ? SIZE : ROOM, WARPS = SIZE / MEMBERS;
  const int member = Threads::rank() % MEMBERS, warp = Threads::rank() / MEMBERS;
  T within[LINES][N];
  if constexpr (MEMBERS > 1) {
    EACH(line, LINES) {
      _Pragma("unroll") for (int step = 1; step < MEMBERS; step *= 2) {
        T earlier[N];
        EACH(n, N) earlier[n] = __shfl_up_sync(~0u, totals[line][n], step * NEAREST);
        kernel.join(earlier, totals[line]);
        if (member >= step) assign(totals[line], earlier);
      }
      EACH(n, N) within[line][n] = __shfl_up_sync(~0u, totals[line][n], NEAREST);
    }
  }
  T* shared = (T*)ptx::dynamic_shared() + Threads::row();
  const auto place = [](int warp, int line, int n) { return ((warp * LINES + line) * N + n) * Threads::ROWS; };
  __syncthreads();
  if (member == MEMBERS - 1) EACH(line, LINES) EACH(n, N) shared[place(warp, line, n)] = totals[line][n];
  __syncthreads();
  EACH(line, LINES) {
    EACH(other, WARPS) {
      if (other == warp) assign(totals[line], carries[line]);
      T later[N];
      EACH(n, N) later[n] = shared[place(other, line, n)];
      kernel.join(carries[line], later);
    }
    if constexpr (MEMBERS > 1) {
      if (member > 0) kernel.join(totals[line], within[line]);
    }
  }
}

// Puts a value at the front of its earlier rows', latest first.
template <class T, int DEPTH>
TW_INLINE void remember(T (&earlier)[DEPTH], const T& value) {
  EACH(age, DEPTH - 1) assign(earlier[DEPTH - 1 - age], earlier[DEPTH - 2 - age]);
  assign(earlier[0], value);
}

// values[first + at], for `at` below N, without indexing registers.
template <int N>
TW_INLINE float pick(const float* values, int first, int at) {
  float chosen = values[first];
  EACH(i, N) if (at == i) chosen = values[first + i];
  return chosen;
}

// A block's threads as eight teams, each made of the four lanes of every warp that mma asks for one
// row of an operand.
template <int THREADS>
struct FragmentTeam {
  static constexpr int WARPS = THREADS / 32;
  static TW_INLINE int row() { return threadIdx.x % 32 / 4; }
  static TW_INLINE int rank() { return threadIdx.x / 32 * 4 + threadIdx.x % 4; }

  template <class Op, class T, int N>
  static TW_INLINE void reduce(T (&values)[N]) {
    EACH(step, 2) EACH(n, N) values[n] = Op::of(values[n], __shfl_xor_sync(~0u, values[n], 1 << step));
    T* shared = (T*)ptx::dynamic_shared();
    __syncthreads();
    EACH(n, N) shared[n * THREADS + threadIdx.x] = values[n];
    __syncthreads();
    EACH(n, N) {
      values[n] = shared[n * THREADS + row() * 4];
      EACH(warp, WARPS - 1) values[n] = Op::of(values[n], shared[n * THREADS + (warp + 1) * 32 + row() * 4]);
    }
  }

  // Adds the products of the warp's runs of eight vectors with its runs of eight matrix rows.
  template <class T>
  static TW_INLINE void multiply(float (&sums)[4], const Pack<T, 8>& vector, const Pack<T, 8>& matrix) {
    EACH(half, 2) {
      const unsigned left[4] = {vector.words[2 * half], 0, vector.words[2 * half + 1], 0};
      mma<T>(sums, left, matrix.words[2 * half], matrix.words[2 * half + 1]);
    }
  }

  // Lets every thread ask for the `total` of the warps' sums for a vector and a matrix row.
  template <int SUMS, int ROWS>
  static TW_INLINE void share(const float (&sums)[SUMS][ROWS][4]) {
    __syncthreads();
    EACH(s, SUMS) EACH(r, ROWS) ((float2*)ptx::dynamic_shared())[(s * ROWS + r) * THREADS + threadIdx.x] = make_float2(sums[s][r][0], sums[s][r][1]);
    __syncthreads();
  }

  template <int SUMS, int ROWS>
  static TW_INLINE float total(const float (&)[SUMS][ROWS][4], int sum, int vector, int row) {
    const float* parts = (const float*)ptx::dynamic_shared() + (sum * ROWS + row / 8) * THREADS * 2 + vector % 8 * 8 + row % 8;
    float all = parts[0];
    EACH(warp, WARPS - 1) all += parts[(warp + 1) * 64];
    return all;
  }
};
