// Loads an f32 operand of the sm_90a product through a warpgroup's registers. Tensor cores take tf32
// only with k contiguous, and the tensor memory accelerator neither transposes, gathers nor splits.
//
// A tile is ROWS lines of 32 floats. A thread has blocks of four lines by four floats.
template <int ROWS, bool K_MAJOR, bool IS_SPLIT>
struct FloatTile {
  static constexpr int BLOCKS = (ROWS + 63) / 64;
  float held[BLOCKS][4][4];

  static TW_INLINE int first_line(int block) { return block * 64 + threadIdx.x % 128 / 8 * 4; }
  static TW_INLINE bool has(int block) { return (block + 1) * 64 <= ROWS || first_line(block) < ROWS; }

  // `find(line, run)` gives the address of the four floats from `4 * run` on in one of the lines that
  // lie in memory, or null for zeros. With IS_RAGGED, a line may end inside a run.
  template <bool IS_RAGGED, class Index, class Find>
  TW_INLINE void fetch(Index top, Index k, Index rows, Index depth, Find find) {
    const Index lines = K_MAJOR ? rows : depth, length = K_MAJOR ? depth : rows;
    EACH(block, BLOCKS) EACH(i, 4) {
      const Index row = top + first_line(block), own = k + threadIdx.x % 8 * 4;
      const Index line = (K_MAJOR ? row : own) + i, start = K_MAJOR ? own : row;
      const float* from = has(block) && line < lines && start < length ? find(line, start / 4) : nullptr;
      float4 run = make_float4(0, 0, 0, 0);
      if (IS_RAGGED && from && start + 4 > length) {
        run.x = from[0];
        if (start + 1 < length) run.y = from[1];
        if (start + 2 < length) run.z = from[2];
      } else if (from) run = __ldcg((const float4*)from);
      held[block][i][0] = run.x, held[block][i][1] = run.y, held[block][i][2] = run.z, held[block][i][3] = run.w;
    }
  }

  // The nearest tf32, but never an infinity for a finite number.
  static TW_INLINE float leading(float x) {
    const unsigned bits = fabsf(x) < 3.4e38f ? __float_as_uint(x) + 0x1000 : __float_as_uint(x + 0.f);
    return __uint_as_float(bits & ~0x1FFFu);
  }

  // With IS_SPLIT, what rounding leaves over goes to a second tile after the first.
  TW_INLINE void store(float* tile) const {
    EACH(block, BLOCKS) if (has(block)) EACH(i, 4) {
      const int line = first_line(block) + i;
      float x[4], high[4];
      EACH(j, 4) x[j] = K_MAJOR ? held[block][i][j] : held[block][j][i], high[j] = leading(x[j]);
      float4* to = (float4*)(tile + line * 32) + (threadIdx.x % 8 ^ line % 8);
      *to = make_float4(high[0], high[1], high[2], high[3]);
      if constexpr (IS_SPLIT) to[ROWS * 8] = make_float4(x[0] - high[0], x[1] - high[1], x[2] - high[2], x[3] - high[3]);
    }
  }
};
