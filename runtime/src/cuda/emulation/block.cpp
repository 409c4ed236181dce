// Runs a grid one block at a time, with each thread on a stack of its own, and checks every access
// to memory that the compiler's sanitizers report.
#include <link.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

namespace tw {
namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t MOST_SHARED = 99 << 10;
// Not a power of two, or the tops of all stacks would compete for the same cache lines.
constexpr size_t STACK = (128 << 10) + 320;
constexpr int POISON = 0xFF;

#ifdef __x86_64__
// swapcontext makes a system call, which would be most of the running time.
struct Context {
  void* stack;
};
extern "C" void tw_switch(Context* from, Context* to);
asm(".text\n.hidden tw_switch\ntw_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

void prepare(Context& context, char* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK) - 2;
  *top = (void*)entry;
  context.stack = top - 6;
}
#else
using Context = ucontext_t;
void tw_switch(Context* from, Context* to) { swapcontext(from, to); }

void prepare(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, entry, 0);
}
#endif

enum class Status { ready, at_warp, at_block, done };

struct Copy {
  void* shared;
  char bytes[16];
  int size;
  unsigned group;
};

struct Thread;
// Does a warp's joint operation, once all the lanes in `mask` are waiting at it.
using Resolver = void (*)(Thread* warp, unsigned mask);

struct Thread {
  Context context;
  Status status;
  unsigned mask;
  Resolver resolve;
  void* request;
  unsigned groups;
  std::vector<Copy> copies;
};

// Who last used two bytes of shared memory, and when.
struct Shadow {
  uint32_t written, read;
  uint16_t writer, reader;
};
// In `reader`, beside one of them: several lanes of a warp, and lanes of several warps.
constexpr uint16_t LANES = 1 << 14, WARPS = 1 << 15;

struct Block {
  const Grid* grid;
  const Kernel* kernel;
  unsigned index, current;
  Context scheduler;
  Thread threads[MOST_THREADS];
  std::unique_ptr<char[]> stacks{new char[MOST_THREADS * STACK]};
  alignas(1024) unsigned char dynamic[MOST_SHARED];
  Range statics, constants, recent;
  std::vector<Shadow> shadows;
  // The clock ticks at each barrier, which orders the accesses made before that time.
  uint32_t clock, block_synced, warp_synced[MOST_THREADS / WARP];
  int votes, last_votes;
  bool failed;
  char message[512];
};

thread_local Block* active;

bool holds(Range range, size_t address, size_t bytes) {
  return address >= range.start && address <= range.end && bytes <= range.end - address;
}

void yield(Status status) {
  Block& block = *active;
  block.threads[block.current].status = status;
  tw_switch(&block.threads[block.current].context, &block.scheduler);
}

void meet(unsigned mask, Resolver resolve, void* request) {
  Thread& thread = active->threads[active->current];
  if (!(mask >> active->current % WARP & 1)) fail("the mask %#x leaves this lane out", mask);
  thread.mask = mask, thread.resolve = resolve, thread.request = request;
  yield(Status::at_warp);
}

// Null if the bytes are not shared memory.
Shadow* shadow_of(Block& block, size_t address, size_t bytes) {
  size_t dynamic = (size_t)block.dynamic, dynamic_bytes = block.grid->shared_bytes;
  if (holds({dynamic, dynamic + dynamic_bytes}, address, bytes)) return &block.shadows[(address - dynamic) / 2];
  if (!holds(block.statics, address, bytes)) return nullptr;
  return &block.shadows[(dynamic_bytes + 1) / 2 + (address - block.statics.start) / 2];
}

void check_races(Block& block, Shadow* shadow, size_t bytes, bool write) {
  unsigned me = block.current;
  auto unordered = [&](unsigned other, uint32_t time) {
    bool same_warp = (other & ~LANES) / WARP == me / WARP;
    return time >= block.block_synced && other != me && !(same_warp && time < block.warp_synced[me / WARP]);
  };
  for (Shadow* s = shadow; s < shadow + bytes / 2; s++) {
    if (unordered(s->writer, s->written))
      fail("race: it %s shared memory that thread %u wrote, with no barrier between", write ? "writes" : "reads", s->writer);
    bool others_read = unordered(s->reader, s->read);
    if (write && others_read)
      fail("race: it writes shared memory that thread %u read, with no barrier between", s->reader % MOST_THREADS);
    if (write) {
      s->writer = me, s->written = block.clock;
    } else {
      if (!others_read) s->reader = me;
      else s->reader |= s->reader % MOST_THREADS / WARP == me / WARP ? LANES : WARPS;
      s->read = block.clock;
    }
  }
}

bool is_allocated(Block& block, size_t address, size_t bytes) {
  if (holds(block.recent, address, bytes)) return true;
  const Range* first = block.grid->allocations;
  const Range* after = std::upper_bound(first, first + block.grid->allocation_count, address,
                                        [](size_t address, Range range) { return address < range.start; });
  if (after == first) return false;
  block.recent = after[-1];
  return holds(block.recent, address, bytes);
}

void check(const void* pointer, size_t bytes, bool write) {
  Block& block = *active;
  size_t address = (size_t)pointer, stack = (size_t)&block.stacks[block.current * STACK];
  if (holds({stack, stack + STACK}, address, bytes)) return;
  if (Shadow* shadow = shadow_of(block, address, bytes)) return check_races(block, shadow, bytes, write);
  if (is_allocated(block, address, bytes) || (!write && holds(block.constants, address, bytes))) return;
  fail("out of bounds: it %s %zu bytes, %td bytes after the start of an allocation of %zu", write ? "writes" : "reads",
       bytes, address - block.recent.start, block.recent.end - block.recent.start);
}

void thread_main() {
  active->kernel->thread(active->grid->parameter);
  yield(Status::done);
}

// Runs a warp until each lane is done or waits for the block. Letting one warp get as far ahead as
// it can is what makes a missing barrier show.
void run_warp(Block& block, unsigned first) {
  Thread* warp = block.threads + first;
  unsigned lanes = std::min(WARP, block.grid->threads - first);
  for (bool progress = true; progress && !block.failed;) {
    unsigned alive = 0;
    for (unsigned lane = 0; lane < lanes && !block.failed; lane++) {
      block.current = first + lane;
      if (warp[lane].status == Status::ready) tw_switch(&block.scheduler, &warp[lane].context);
      alive |= unsigned(warp[lane].status != Status::done) << lane;
    }
    progress = false;
    for (unsigned lane = 0; lane < lanes && !block.failed; lane++) {
      if (warp[lane].status != Status::at_warp) continue;
      unsigned mask = warp[lane].mask & alive, arrived = 0;
      for (unsigned other = 0; other < lanes; other++) {
        const Thread& t = warp[other];
        arrived |= unsigned(t.status == Status::at_warp && t.mask == warp[lane].mask && t.resolve == warp[lane].resolve) << other;
      }
      if (arrived != mask) continue;
      warp[lane].resolve(warp, mask);
      for (unsigned other = 0; other < lanes; other++)
        if (mask >> other & 1) warp[other].status = Status::ready;
      progress = true;
    }
  }
}

void describe(Block& block, const char* format, va_list arguments) {
  int used = snprintf(block.message, sizeof block.message, "block %u, thread %u: ", block.index, block.current);
  vsnprintf(block.message + used, sizeof block.message - used, format, arguments);
  block.failed = true;
}

// Like `fail`, for code that is not on a thread's stack.
void reject(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  describe(*active, format, arguments);
  va_end(arguments);
}

void run_block(Block& block) {
  unsigned threads = block.grid->threads;
  memset(block.dynamic, POISON, block.grid->shared_bytes);
  memset((void*)block.statics.start, POISON, block.statics.end - block.statics.start);
  for (unsigned t = 0; t < threads; t++) {
    Thread& thread = block.threads[t];
    prepare(thread.context, &block.stacks[t * STACK], thread_main);
    thread.status = Status::ready, thread.groups = 0;
    thread.copies.clear();
  }
  for (bool waiting = true; waiting && !block.failed;) {
    block.block_synced = ++block.clock;
    block.last_votes = block.votes, block.votes = 0;
    for (unsigned first = 0; first < threads; first += WARP) run_warp(block, first);
    waiting = false;
    for (block.current = 0; block.current < threads && !block.failed; block.current++) {
      Status& status = block.threads[block.current].status;
      if (status == Status::at_warp) reject("deadlock: the rest of its warp never joins its warp operation");
      if (status == Status::at_block) status = Status::ready, waiting = true;
    }
  }
}

// Finds the segments of the library that holds the kernel.
int find_segments(dl_phdr_info* library, size_t, void*) {
  Range image = {SIZE_MAX, 0}, statics = {0, 0};
  for (const auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
    size_t start = library->dlpi_addr + segment->p_vaddr, locals = (size_t)library->dlpi_tls_data;
    if (segment->p_type == PT_LOAD) image = {std::min(image.start, start), std::max(image.end, start + segment->p_memsz)};
    if (segment->p_type == PT_TLS) statics = {locals, locals + segment->p_memsz};
  }
  if (!holds(image, (size_t)active->kernel->thread, 1)) return 0;
  active->constants = image, active->statics = statics;
  return 1;
}

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

}  // namespace

const char* run(const Grid& grid, const Kernel& kernel) {
  thread_local std::unique_ptr<Block> owned(new Block());
  Block& block = *(active = owned.get());
  block.grid = &grid, block.kernel = &kernel, block.failed = false;
  block.index = block.current = block.clock = 0, block.recent = {};
  dl_iterate_phdr(find_segments, nullptr);
  if (kernel.parameter_bytes != grid.parameter_bytes)
    reject("its parameter has %zu bytes but was given %zu", kernel.parameter_bytes, grid.parameter_bytes);
  if (grid.threads == 0 || grid.threads > MOST_THREADS) reject("a block cannot have %u threads", grid.threads);
  block.shadows.assign((grid.shared_bytes + block.statics.end - block.statics.start) / 2 + 2, {});
  std::fill(std::begin(block.warp_synced), std::end(block.warp_synced), 0);
  // Backwards, because nothing may depend on the order of blocks.
  for (block.index = grid.blocks; block.index-- > 0 && !block.failed;) run_block(block);
  return block.failed ? block.message : nullptr;
}

unsigned thread_index() { return active->current; }
unsigned block_index() { return active->index; }
unsigned block_size() { return active->grid->threads; }
unsigned grid_size() { return active->grid->blocks; }
unsigned char* dynamic_shared() { return active->dynamic; }

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  describe(*active, format, arguments);
  va_end(arguments);
  yield(Status::done);
  abort();
}

int sync_block(bool vote) {
  active->votes += vote;
  yield(Status::at_block);
  return active->last_votes;
}

void check_atomic(const void* pointer, size_t bytes) {
  size_t address = (size_t)pointer;
  if (address % bytes || !(shadow_of(*active, address, bytes) || is_allocated(*active, address, bytes)))
    fail("an atomic operation is misaligned or out of bounds");
}

// The destination holds poison until the thread waits for the copy.
void copy_async(void* shared, const void* global, int bytes, int size) {
  Block& block = *active;
  if ((size_t)shared % size || (bytes && (size_t)global % size)) fail("misaligned: an asynchronous copy needs %d bytes", size);
  if (bytes < 0 || bytes > size || !shadow_of(block, (size_t)shared, size)) fail("out of bounds: an asynchronous copy misses shared memory");
  if (bytes) check(global, bytes, false);
  check(shared, size, true);
  Thread& thread = block.threads[block.current];
  thread.copies.push_back({shared, {}, size, thread.groups});
  if (bytes) memcpy(thread.copies.back().bytes, global, bytes);
  memset(shared, POISON, size);
}

void commit_copies() { active->threads[active->current].groups++; }

void wait_copies(unsigned pending) {
  Thread& thread = active->threads[active->current];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + pending < thread.groups; copy++) {
    check(copy->shared, copy->size, true);
    memcpy(copy->shared, copy->bytes, copy->size);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

extern "C" {
#define TW_ACCESSES(prefix, bytes)                                                   \
  void __tsan_##prefix##read##bytes(void* address) { check(address, bytes, false); } \
  void __tsan_##prefix##write##bytes(void* address) { check(address, bytes, true); }
TW_ACCESSES(, 1) TW_ACCESSES(, 2) TW_ACCESSES(, 4) TW_ACCESSES(, 8) TW_ACCESSES(, 16)
TW_ACCESSES(unaligned_, 2) TW_ACCESSES(unaligned_, 4) TW_ACCESSES(unaligned_, 8) TW_ACCESSES(unaligned_, 16)

void __tsan_init() {}
void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, true); }
void __ubsan_handle_type_mismatch_v1(SourceLocation* at, void*) { fail("misaligned access at %s:%u", at->file, at->line); }
void __ubsan_handle_out_of_bounds(SourceLocation* at, void*) { fail("out of bounds: an array index at %s:%u", at->file, at->line); }
void __ubsan_handle_divrem_overflow(SourceLocation* at, void*, void*) { fail("division by zero at %s:%u", at->file, at->line); }
}

}  // namespace tw
