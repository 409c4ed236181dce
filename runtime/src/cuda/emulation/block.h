// What a kernel that was compiled for the host asks of the library that runs its blocks.
#pragma GCC visibility push(default)
namespace tw {

using size_t = decltype(sizeof 0);

struct Range {
  size_t start, end;
};

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes;
  const void* parameter;
  size_t parameter_bytes;
  const Range* allocations;
  size_t allocation_count;
};

struct Kernel {
  void (*thread)(const void* parameter);
  size_t parameter_bytes;
  // A thread-local variable of the kernel's library. The others there are its shared memory.
  void* anchor;
};

// Null, or what went wrong.
const char* run(const Grid& grid, const Kernel& kernel);

[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned block_index();
[[gnu::const]] unsigned block_size();
[[gnu::const]] unsigned grid_size();
[[gnu::const]] unsigned char* dynamic_shared();

[[noreturn]] void fail(const char* format, ...);

// Gives how many threads passed true.
int sync_block(bool vote);
void sync_warp(unsigned mask);
unsigned ballot(unsigned mask, bool vote);
unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source_lane);

// Checks the address of an atomic operation, which races with nothing.
void check_atomic(const void* address, size_t bytes);

void copy_async(void* shared, const void* global, int bytes, int size);
void commit_copies();
void wait_copies(unsigned pending);

enum class Format { bf16, f16, tf32 };
void load_matrices(unsigned* registers, const void* row, bool transposed);
void mma(Format format, float* c, const unsigned* a, unsigned b0, unsigned b1);

[[gnu::const]] unsigned short to_bf16(float value);
[[gnu::const]] unsigned short to_f16(float value);
[[gnu::const]] float from_f16(unsigned short bits);

}  // namespace tw
#pragma GCC visibility pop
