// CUDA C's keywords, types and functions, and the wrappers of ptx.cuh, for a host compiler. Like
// generated code it includes no header, so the two see the same names.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Unless it is marked as used, an array that is never written is taken to hold zeros.
#define __shared__ __attribute__((used)) static thread_local

// For helpers that touch only their own variables, which need no checks.
#define TW_PURE __attribute__((always_inline)) static inline

using size_t = tw::size_t;

#define TW_VECTORS(name, T)                                                         \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                \
  struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  TW_PURE name##2 make_##name##2(T x, T y) { return {x, y}; }                       \
  TW_PURE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
TW_VECTORS(char, signed char)
TW_VECTORS(uchar, unsigned char)
TW_VECTORS(short, short)
TW_VECTORS(ushort, unsigned short)
TW_VECTORS(int, int)
TW_VECTORS(uint, unsigned)
TW_VECTORS(longlong, long long)
TW_VECTORS(ulonglong, unsigned long long)
TW_VECTORS(float, float)

struct uint3 {
  unsigned x, y, z;
};
#define threadIdx (uint3{tw::thread_index(), 0, 0})
#define blockIdx (uint3{tw::block_index(), 0, 0})
#define blockDim (uint3{tw::block_size(), 1, 1})
#define gridDim (uint3{tw::grid_size(), 1, 1})
constexpr int warpSize = 32;

TW_PURE void __syncthreads() { tw::sync_block(false); }
TW_PURE int __syncthreads_count(int vote) { return tw::sync_block(vote); }
TW_PURE int __syncthreads_or(int vote) { return tw::sync_block(vote) != 0; }
TW_PURE int __syncthreads_and(int vote) { return tw::sync_block(!vote) == 0; }
TW_PURE void __syncwarp(unsigned mask = ~0u) { tw::sync_warp(mask); }
TW_PURE void __threadfence() {}
TW_PURE void __trap() { tw::fail("it trapped"); }
TW_PURE unsigned __ballot_sync(unsigned mask, int vote) { return tw::ballot(mask, vote); }
TW_PURE int __any_sync(unsigned mask, int vote) { return tw::ballot(mask, vote) != 0; }
TW_PURE int __all_sync(unsigned mask, int vote) { return tw::ballot(mask, !vote) == 0; }

template <class T>
__attribute__((no_sanitize_thread)) T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = tw::shuffle(mask, bits, (tw::thread_index() % 32 & -width) + (source & (width - 1)));
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// A source outside the lane's group of `width` gives the lane its own value.
#define TW_SHUFFLE(name, source)                                                  \
  template <class T>                                                              \
  T name(unsigned mask, T value, int step, int width = 32) {                      \
    int lane = tw::thread_index() & (width - 1), from = source;                   \
    return __shfl_sync(mask, value, from < 0 || from >= width ? lane : from, width); \
  }
TW_SHUFFLE(__shfl_xor_sync, lane ^ step)
TW_SHUFFLE(__shfl_down_sync, lane + step)
TW_SHUFFLE(__shfl_up_sync, lane - step)

// Threads take turns, so any operation is atomic. Floating-point ones are left out on purpose.
#define TW_ATOMIC(name, T, result, ...)                                           \
  __attribute__((no_sanitize_thread)) inline T name(T* address, __VA_ARGS__) {    \
    tw::check_atomic(address, sizeof(T));                                         \
    T old = *address;                                                             \
    *address = result;                                                            \
    return old;                                                                   \
  }
#define TW_INTEGERS(T)                                                            \
  TW_ATOMIC(atomicCAS, T, old == expected ? value : old, T expected, T value)     \
  TW_ATOMIC(atomicExch, T, value, T value)                                        \
  TW_ATOMIC(atomicAdd, T, old + value, T value)                                   \
  TW_ATOMIC(atomicOr, T, old | value, T value)                                    \
  TW_ATOMIC(atomicMin, T, value < old ? value : old, T value)                     \
  TW_ATOMIC(atomicMax, T, value > old ? value : old, T value)
TW_INTEGERS(int)
TW_INTEGERS(unsigned)
TW_INTEGERS(unsigned long long)
TW_ATOMIC(atomicInc, unsigned, old >= limit ? 0 : old + 1, unsigned limit)

template <class T> TW_PURE T __ldg(const T* address) { return *address; }
template <class T> TW_PURE T __ldcg(const T* address) { return *address; }
template <class T> TW_PURE T __ldcs(const T* address) { return *address; }
template <class T> TW_PURE void __stcg(T* address, T value) { *address = value; }
template <class T> TW_PURE void __stcs(T* address, T value) { *address = value; }

TW_PURE int __popc(unsigned x) { return __builtin_popcount(x); }
TW_PURE int __ffs(int x) { return __builtin_ffs(x); }
TW_PURE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
TW_PURE unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
TW_PURE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

TW_PURE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
TW_PURE float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
TW_PURE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
TW_PURE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
// Saturates, as the GPU does. NaN gives the most negative value there, not zero.
TW_PURE long long __float2ll_rz(float x) { return x >= 0x1p63f ? ~0ull >> 1 : x > -0x1p63f ? (long long)x : 1ull << 63; }

template <class A, class B> TW_PURE auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> TW_PURE auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
template <class T> TW_PURE T abs(T x) { return x < 0 ? -x : x; }
TW_PURE long long llabs(long long x) { return abs(x); }
TW_PURE bool isnan(float x) { return x != x; }
TW_PURE bool isinf(float x) { return __builtin_isinf(x); }

extern "C" {
#pragma GCC visibility push(default)
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), sqrtf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), fabsf(float);
float floorf(float), ceilf(float), truncf(float), rintf(float), nearbyintf(float);
float powf(float, float), fmodf(float, float), fmaxf(float, float), fminf(float, float), copysignf(float, float);
float fmaf(float, float, float);
#pragma GCC visibility pop
}
TW_PURE float rsqrtf(float x) { return 1 / sqrtf(x); }
TW_PURE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
TW_PURE float __fdividef(float a, float b) { return a / b; }
TW_PURE float __frcp_rn(float x) { return 1 / x; }
#define __expf expf
#define __logf logf
#define __log2f log2f

namespace ptx {

TW_PURE unsigned char* dynamic_shared() { return tw::dynamic_shared(); }
TW_PURE void copy_async(void* shared, const void* global, int bytes) { tw::copy_async(shared, global, bytes, 16); }
TW_PURE void copy_word_async(void* shared, const void* global, int bytes) { tw::copy_async(shared, global, bytes, 4); }
TW_PURE void commit_copies() { tw::commit_copies(); }
template <int PENDING> TW_PURE void wait_copies() { tw::wait_copies(PENDING); }

TW_PURE void load_matrices(unsigned (&r)[4], const void* row) { tw::load_matrices(r, row, false); }
TW_PURE void load_matrices_transposed(unsigned (&r)[4], const void* row) { tw::load_matrices(r, row, true); }

#define TW_HOST_MMA(format)                                                                \
  TW_PURE void mma_##format(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    tw::mma(tw::Format::format, c, a, b0, b1);                                             \
  }
TW_HOST_MMA(bf16)
TW_HOST_MMA(f16)
TW_HOST_MMA(tf32)

TW_PURE unsigned pack_bf16(float low, float high) { return tw::to_bf16(low) | (unsigned)tw::to_bf16(high) << 16; }
TW_PURE unsigned pack_f16(float low, float high) { return tw::to_f16(low) | (unsigned)tw::to_f16(high) << 16; }
TW_PURE float f16_to_float(unsigned short bits) { return tw::from_f16(bits); }
TW_PURE float bf16_to_float(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }

#define TW_HOST_FMA(format)                                                                                 \
  TW_PURE unsigned fma_##format(unsigned a, unsigned b, unsigned c) {                                       \
    return pack_##format(fmaf(format##_to_float(a), format##_to_float(b), format##_to_float(c)),            \
                         fmaf(format##_to_float(a >> 16), format##_to_float(b >> 16), format##_to_float(c >> 16))); \
  }
TW_HOST_FMA(bf16)
TW_HOST_FMA(f16)

TW_PURE unsigned round_to_tf32(float x) { return __float_as_uint(x) + (x == x ? 0x1000 : 0); }
TW_PURE void prefetch_to_l2(const void*) {}
TW_PURE void await_predecessor() {}
TW_PURE void release_successor() {}

TW_PURE float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
TW_PURE float exp2_approx(float x) { return flushed(exp2f(x)); }
TW_PURE float log2_approx(float x) { return log2f(flushed(x)); }
TW_PURE float reciprocal_approx(float x) { return flushed(1 / flushed(x)); }
TW_PURE float max_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
TW_PURE float min_nan(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }

}  // namespace ptx

namespace tw {

inline thread_local char anchor;

template <class Args, void (*KERNEL)(Args)>
__attribute__((no_sanitize("thread", "alignment"))) void thread_entry(const void* parameter) {
  alignas(Args) char copy[sizeof(Args)];
  __builtin_memcpy(copy, parameter, sizeof copy);
  KERNEL(*(Args*)copy);
}

template <class Args>
Args parameter_of(void (*)(Args));

}  // namespace tw

#define TW_EXPORT(name)                                                                    \
  extern "C" __attribute__((visibility("default"), no_sanitize_thread))                    \
  const char* tw_launch_##name(const tw::Grid& grid) {                                     \
    using Args = decltype(tw::parameter_of(name));                                         \
    return tw::run(grid, {tw::thread_entry<Args, name>, sizeof(Args), &tw::anchor});       \
  }
