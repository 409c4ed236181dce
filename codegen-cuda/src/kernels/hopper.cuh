// The instructions of sm_90a: barriers in shared memory, the tensor memory accelerator and wgmma.
#define TW_HOPPER
namespace ptx {

struct __align__(64) TensorMap { unsigned char opaque[128]; };

struct Barrier {
  u64 state;

  TW_INLINE void expect(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  TW_INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  TW_INLINE void arrive_in(int block_of_cluster) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 ::"r"(shared_address(this)), "r"(block_of_cluster) : "memory");
  }
  TW_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  TW_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Waits for the phase of this parity to end. On a new barrier, that of parity one has.
  TW_INLINE void wait(int parity) {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

TW_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
TW_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// Barrier zero is the block's.
TW_INLINE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }
// A barrier between two warpgroups, of which only one waits.
TW_INLINE void await_pair(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
TW_INLINE void signal_pair(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }
// The same place in the shared memory of another of the cluster's blocks.
template <class T>
TW_INLINE T* in_block(T* shared, int block_of_cluster) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block_of_cluster));
  return shared;
}
// Lets wgmma and the tensor memory accelerator see what this thread has put in shared memory.
TW_INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
TW_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the map's box at (x, y, z) to the same place in each of the cluster's first BLOCKS blocks.
template <int BLOCKS>
TW_INLINE void copy_box(void* shared, const TensorMap& map, int x, int y, int z, Barrier& done) {
  if constexpr (BLOCKS == 1) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&done)) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&done)),
                 "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
  }
}

// Copies the box at (x, y, z, w) of a map with four axes.
TW_INLINE void copy_box(void* shared, const TensorMap& map, int x, int y, int z, int w, Barrier& done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&done)) : "memory");
}

// Starts copying shared memory to the map's box at (x, y, z), less what lies outside the map.
TW_INLINE void store_box(const TensorMap& map, int x, int y, int z, const void* shared) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(shared)) : "memory");
}
TW_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but this thread's latest groups of stores have left shared memory.
template <int PENDING> TW_INLINE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices, from mma's layout to the rows at which eight lanes each point.
TW_INLINE void store_matrices(void* shared, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(shared)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

TW_INLINE void store_matrices_transposed(void* shared, const unsigned (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(shared)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Opaque, so that the compiler does not merge the stores of different branches into moves.
TW_INLINE void store_pair(float* shared, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(shared_address(shared)), "f"(low), "f"(high) : "memory");
}

TW_INLINE float nearest_tf32(float x) {
  unsigned bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

template <int COUNT> TW_INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> TW_INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Describes lines of 128 swizzled bytes, in slabs that lie `slab_bytes` apart. Adding one moves
// it on by 16 bytes.
TW_INLINE u64 describe(const void* shared, int slab_bytes) {
  return 0x4000004000000000ull | (u64)(slab_bytes >> 4) << 16 | (shared_address(shared) & 0x3FFFF) >> 4;
}

TW_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> TW_INLINE void wait_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of the accumulators past this point.
template <int GROUPS>
TW_INLINE void pin(float (&sums)[GROUPS][4]) {
  EACH(j, GROUPS) EACH(r, 4) asm volatile("" : "+f"(sums[j][r])::"memory");
}

// A warpgroup's 64 x N x 16 product. The generator defines those that a unit uses:
//   add<A_K_MAJOR, B_K_MAJOR>(sums, a, b, keep) with both operands described, and
//   add<B_K_MAJOR>(sums, a, b, keep) with `a` in registers. Without `keep`, they overwrite.
template <class T, int N> struct Wgmma;

}  // namespace ptx
