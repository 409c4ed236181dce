// An f32 operand of the sm_90a product. Tensor cores take tf32 only with k contiguous, and the tensor
// memory accelerator neither transposes, gathers nor splits. So a tile first lands as it lies in memory,
// in swizzled squares of 32 by 32, and then a warp puts each square right where it is.
template <int ROWS, bool K_MAJOR>
struct FloatTile {
  static constexpr int SQUARES = ROWS / 32;

  static TW_INLINE float4* place(float* tile, int square, int line, int run) {
    return (float4*)tile + (square * 32 + line) * 8 + (run ^ line % 8);
  }

  template <class Visit>
  static TW_INLINE void for_own_squares(Visit visit) {
    EACH(round, (SQUARES + 3) / 4) {
      const int square = round * 4 + threadIdx.x / 32 % 4;
      if (SQUARES % 4 == 0 || square < SQUARES) visit(square);
    }
  }

  static TW_INLINE void fill(float* tile, const ptx::TensorMap& map, int row, int k, int batch, ptx::Barrier& done) {
    if constexpr (K_MAJOR) ptx::copy_box<1>(tile, map, k, row, batch, done);
    else EACH(square, SQUARES) ptx::copy_box<1>(tile + square * 32 * 32, map, row + square * 32, k, batch, done);
  }

  template <class Kernel, class Index>
  static TW_INLINE void gather(const Kernel& kernel, float* tile, int batch, Index top, Index k) {
    const Sizes<Index> size = kernel.sizes();
    for_own_squares([&](int square) {
      constexpr int RUN = Kernel::A_RUN, PER_LINE = 32 / RUN;
      _Pragma("unroll 8") for (int i = 0; i < PER_LINE; i++) {
        const int line = threadIdx.x % 32 / PER_LINE + i * RUN, along = threadIdx.x % PER_LINE * RUN;
        const Index first = top + square * 32, row = (K_MAJOR ? first : k) + line, run = ((K_MAJOR ? k : first) + along) >> RUN / 2;
        const bool exists = (row < (K_MAJOR ? size.m : size.k)) & (run * RUN < (K_MAJOR ? size.k : size.m)) & kernel.a_holds(batch, row, run);
        copy_run<RUN>((float*)place(tile, square, line, along / 4) + along % 4, kernel.a_run(batch, row, run), exists);
      }
    });
  }

  // The nearest tf32, but never an infinity for a finite number.
  static TW_INLINE float leading(float x) {
    const unsigned bits = fabsf(x) < 3.4e38f ? __float_as_uint(x) + 0x1000 : __float_as_uint(x + 0.f);
    return __uint_as_float(bits & ~0x1FFFu);
  }

  // With SPLITS, what rounding leaves over goes to a second tile after the first. A thread has two blocks
  // of four by four, on diagonals, so that eight neighbours read and write different banks.
  template <bool ROUNDS, bool SPLITS>
  static TW_INLINE void arrange(float* tile) {
    for_own_squares([&](int square) {
      const int run = threadIdx.x % 8, diagonal = threadIdx.x % 32 / 8;
      float held[2][4][4];
      EACH(block, 2) EACH(i, 4) {
        const float4 own = *place(tile, square, (run ^ diagonal ^ block * 4) * 4 + i, run);
        held[block][i][0] = own.x, held[block][i][1] = own.y, held[block][i][2] = own.z, held[block][i][3] = own.w;
      }
      if constexpr (!K_MAJOR) __syncwarp();
      EACH(block, 2) EACH(i, 4) {
        float x[4], high[4];
        EACH(j, 4) x[j] = K_MAJOR ? held[block][i][j] : held[block][j][i], high[j] = SPLITS ? leading(x[j]) : ROUNDS ? ptx::nearest_tf32(x[j]) : x[j];
        const int other = run ^ diagonal ^ block * 4;
        float4* to = K_MAJOR ? place(tile, square, other * 4 + i, run) : place(tile, square, run * 4 + i, other);
        *to = make_float4(high[0], high[1], high[2], high[3]);
        if constexpr (SPLITS) to[ROWS * 8] = make_float4(x[0] - high[0], x[1] - high[1], x[2] - high[2], x[3] - high[3]);
      }
    });
  }
};
