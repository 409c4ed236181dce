// Element types, vectors of them, and the scalar operations that C lacks.
#define TW_INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

using i64 = long long;
using u64 = unsigned long long;
using i8 = signed char;
using u8 = unsigned char;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Indices

template <class Index>
TW_INLINE Index quotient(Index a, Index b) {
  if constexpr (sizeof(Index) == 4) return b == 0 ? 0 : (unsigned)a / (unsigned)b;
  else return b == 0 ? 0 : (u64)a / (u64)b;
}
template <class Index> TW_INLINE Index remainder_of(Index a, Index b) { return a - quotient(a, b) * b; }
template <class Index> TW_INLINE Index floor_quotient(Index a, Index b) { return a < 0 ? ~quotient<Index>(~a, b) : quotient(a, b); }
template <class Index> TW_INLINE Index floor_remainder(Index a, Index b) { return a - floor_quotient(a, b) * b; }
template <class Index> TW_INLINE Index least(Index a, Index b) { return b < a ? b : a; }
template <class Index> TW_INLINE Index greatest(Index a, Index b) { return b > a ? b : a; }
template <class Index> TW_INLINE Index count_of(Index length, int piece) { return quotient<Index>(length + piece - 1, piece); }

// Arithmetic

constexpr float LOG2_E = 1.44269504f;
#define TW_INFINITY __uint_as_float(0x7F800000)

TW_INLINE float exponential(float x) { return ptx::exp2_approx(x * LOG2_E); }
TW_INLINE float sigmoid(float x) { return ptx::reciprocal_approx(1.0f + ptx::exp2_approx(x * -LOG2_E)); }
// erf to within 2e-7, which for tiny arguments is not many digits: 1 - 2^(t P(t)), by a minimax fit.
TW_INLINE float erf_absolute(float x) {
  constexpr float FIT[] = {-3.76751123e-05f, 3.8956129e-04f, -1.33008778e-03f, -1.00128225e-03f, 2.84239221e-02f, -0.148547128f, -0.918404996f, -1.62790918f};
  const float t = ptx::min_nan(fabsf(x), 4.0f);
  float p = FIT[0];
  EACH(i, 7) p = fmaf(p, t, FIT[i + 1]);
  return copysignf(1.0f - ptx::exp2_approx(p * t), x);
}

TW_INLINE i64 to_integer(float x) { return x == x ? __float2ll_rz(x) : 0; }
TW_INLINE i64 negated(i64 x) { return 0 - (u64)x; }
TW_INLINE i64 magnitude(i64 x) { return x < 0 ? negated(x) : x; }
TW_INLINE i64 divided(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? negated(a) : a / b; }
TW_INLINE i64 left_over(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }

TW_INLINE u64 mix(u64 z) {
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

TW_INLINE float uniform(i64 key, i64 stream, i64 counter) {
  const u64 bits = mix(mix(mix(key) + stream) + counter * 0x9E3779B97F4A7C15ull);
  return (float)(int)(bits >> 40) * 0x1p-24f;
}

struct Sum {
  template <class T> static TW_INLINE T of(T a, T b) { return a + b; }
  static TW_INLINE i64 of(i64 a, i64 b) { return (u64)a + (u64)b; }
};
struct Product {
  template <class T> static TW_INLINE T of(T a, T b) { return a * b; }
  static TW_INLINE i64 of(i64 a, i64 b) { return (u64)a * (u64)b; }
};
struct Max {
  template <class T> static TW_INLINE T of(T a, T b) { return greatest(a, b); }
  static TW_INLINE float of(float a, float b) { return ptx::max_nan(a, b); }
};
struct Min {
  template <class T> static TW_INLINE T of(T a, T b) { return least(a, b); }
  static TW_INLINE float of(float a, float b) { return ptx::min_nan(a, b); }
};

// Vectors

template <class T> constexpr bool is_half = is_same<T, bf16> || is_same<T, f16>;

template <class T>
TW_INLINE unsigned pair_of(float low, float high) {
  if constexpr (is_same<T, bf16>) return ptx::pack_bf16(low, high);
  else return ptx::pack_f16(low, high);
}

// N neighbouring elements as they lie in memory. Kept as words, a load needs no instruction
// after it until a lane is used, so many can be in flight.
template <class T, int N>
struct Pack {
  static constexpr int SIZE = sizeof(T), BYTES = SIZE * N;
  unsigned words[(BYTES + 3) / 4] = {};

  TW_INLINE void read(const T* from) {
    if constexpr (BYTES >= 16) {
      EACH(i, BYTES / 16) {
        const uint4 v = ((const uint4*)from)[i];
        words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
      }
    } else if constexpr (BYTES == 8) {
      const uint2 v = *(const uint2*)from;
      words[0] = v.x, words[1] = v.y;
    } else if constexpr (BYTES == 4) words[0] = *(const unsigned*)from;
    else if constexpr (BYTES == 2) words[0] = *(const unsigned short*)from;
    else words[0] = *(const u8*)from;
  }

  TW_INLINE void write(T* to) const {
    if constexpr (BYTES >= 16) {
      EACH(i, BYTES / 16) ((uint4*)to)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    } else if constexpr (BYTES == 8) *(uint2*)to = make_uint2(words[0], words[1]);
    else if constexpr (BYTES == 4) *(unsigned*)to = words[0];
    else if constexpr (BYTES == 2) *(unsigned short*)to = words[0];
    else *(u8*)to = words[0];
  }

  // The first `count` lanes alone. The others must be zero before a read.
  TW_INLINE void read(const T* from, int count) {
    if (count == N) return read(from);
    EACH(l, N) {
      Pack<T, 1> one;
      if (l < count) one.read(from + l);
      EACH(w, (SIZE + 3) / 4) words[l * SIZE / 4 + w] |= one.words[w] << l * SIZE % 4 * 8;
    }
  }

  TW_INLINE void write(T* to, int count) const {
    if (count == N) return write(to);
    EACH(l, N) {
      Pack<T, 1> one;
      EACH(w, (SIZE + 3) / 4) one.words[w] = words[l * SIZE / 4 + w] >> l * SIZE % 4 * 8;
      if (l < count) one.write(to + l);
    }
  }

  TW_INLINE auto operator[](int l) const {
    const unsigned word = words[l * SIZE / 4];
    if constexpr (is_same<T, float>) return __uint_as_float(word);
    else if constexpr (is_same<T, bf16>) return __uint_as_float(l % 2 ? word & 0xFFFF0000 : word << 16);
    else if constexpr (is_same<T, f16>) return ptx::f16_to_float(word >> l % 2 * 16);
    else if constexpr (is_same<T, i64>) return (i64)((u64)words[2 * l + 1] << 32 | word);
    else return (int)(T)(word >> l * SIZE % 4 * 8);
  }
};

// Some bits of a byte as a float, less a small number. They are masked four bytes at a time and set
// into the mantissa of 2^23, since the conversion instruction would be slower than memory.
template <class T, int N>
TW_INLINE float widened(const Pack<T, N>& bytes, int lane, int shift, int bits, int less) {
  constexpr bool IS_SIGNED = is_same<T, i8>;
  const unsigned word = bytes.words[lane / 4] >> shift & ((1u << bits) - 1) * 0x01010101;
  const unsigned sum = __byte_perm(word ^ (IS_SIGNED ? 0x80808080 : 0), 0x4B000000, 0x7650 + lane % 4);
  return __uint_as_float(sum) - (0x1p23f + (IS_SIGNED ? 128 : 0) + less);
}

template <class T, class Value, int N>
TW_INLINE Pack<T, N> packed(const Value (&values)[N]) {
  Pack<T, N> pack;
  if constexpr (is_half<T>) {
    EACH(w, (N + 1) / 2) pack.words[w] = pair_of<T>(values[2 * w], values[least(2 * w + 1, N - 1)]);
  } else if constexpr (is_same<T, float>) {
    EACH(l, N) pack.words[l] = __float_as_uint(values[l]);
  } else if constexpr (is_same<T, i64>) {
    EACH(l, N) pack.words[2 * l] = values[l], pack.words[2 * l + 1] = (u64)values[l] >> 32;
  } else if constexpr (is_same<T, int>) {
    EACH(l, N) pack.words[l] = values[l];
  } else {
    EACH(l, N) pack.words[l / 4] |= (unsigned)(u8)values[l] << l % 4 * 8;
  }
  return pack;
}

template <class T, int N> TW_INLINE unsigned first_word(const Pack<T, N>& pack) { return pack.words[0]; }

template <class T>
TW_INLINE auto load(const T* from, bool wanted) {
  Pack<T, 1> one;
  if (wanted) one.read(from);
  return one[0];
}

template <class T, class Value>
TW_INLINE void store(T* to, Value value) {
  const Value values[1] = {value};
  packed<T>(values).write(to);
}

template <class T>
TW_INLINE float rounded(float value) {
  const float values[1] = {value};
  return packed<T>(values)[0];
}

template <class T, int N>
TW_INLINE void round_lanes(float (&values)[N]) {
  const Pack<T, N> pack = packed<T>(values);
  EACH(l, N) values[l] = pack[l];
}

// sums += left x right on tensor cores, for a right operand of eight columns. Floats are taken as tf32.
template <class T>
TW_INLINE void mma(float (&sums)[4], const unsigned (&left)[4], unsigned low, unsigned high) {
  if constexpr (is_same<T, bf16>) ptx::mma_bf16(sums, left, low, high);
  else if constexpr (is_same<T, f16>) ptx::mma_f16(sums, left, low, high);
  else ptx::mma_tf32(sums, left, low, high);
}

TW_INLINE void raise_fault(u64* fault, unsigned check, i64 index) {
  constexpr i64 LIMIT = (1ll << 47) - 1;
  atomicCAS(fault, 0ull, (u64)(check + 1) << 48 | (greatest(least(index, LIMIT), -LIMIT) & ((1ull << 48) - 1)));
}
