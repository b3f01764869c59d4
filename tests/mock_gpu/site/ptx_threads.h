// A grid on one host thread. Each GPU thread is a fiber that runs until it has to wait, so a missing barrier gives a
// wrong answer every time. Blocks run in turn, unless they may wait for each other.
#include <sys/mman.h>
#include <ucontext.h>

#include <map>
#include <vector>

#include "ptx_values.h"

struct Shape { u32 grid[3], block[3], cluster[3], shared, cooperative; };
struct Barrier { u32 arrived, round; };
struct Warp { u32 alive; u64 offered[32]; std::map<u32, Barrier> barriers; };
struct Block { u32 index[3], alive; u64 shared; Barrier barrier; Warp warps[32]; };
struct Thread { u32 index[3], number; Block* block; bool done; ucontext_t context; };

static Shape shape;
static void** variables;
static Thread* self;
static std::vector<Block> blocks;  // that run now
static ucontext_t scheduler;
static Barrier cluster_barrier;
static u64 clock_ns, workspace[2];

static u32 product(const u32* sizes) { return sizes[0] * sizes[1] * sizes[2]; }
static u64 grid_workspace() { return shape.cooperative ? u64(workspace) : 0; }
static u32 rank_in_cluster() { return self->block - blocks.data(); }
static void let_others_run() { swapcontext(&self->context, &scheduler); }

#include "ptx_copies.h"

// `expected` is asked again and again, since a thread that has ended counts as having arrived.
template <class Count> void wait(Barrier& barrier, Count expected) {
  const u32 round = barrier.round;
  for (++barrier.arrived; barrier.round == round; let_others_run()) {
    if (barrier.arrived >= expected()) return void(barrier = {0, round + 1});
  }
}

static void sync_block() { wait(self->block->barrier, [] { return self->block->alive; }); }
static void sync_cluster() { wait(cluster_barrier, [] { return product(shape.cluster) * product(shape.block); }); }

struct Lanes {
  u64 values[32];
  u32 mask;
  u64 of(int lane) const { return values[lane < 0 ? self->number % 32 : lane]; }
  u32 ballot() const {
    u32 bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= u32(values[lane] != 0) << lane;
    return bits & mask;
  }
  bool any() const { return ballot(); }
  bool all() const { return ballot() == mask; }
};

static Lanes across_warp(u32 mask, u64 value) {
  Warp& warp = self->block->warps[self->number / 32];
  const auto members = [&] { return u32(std::popcount(mask & warp.alive)); };
  warp.offered[self->number % 32] = value;
  wait(warp.barriers[mask], members);
  Lanes lanes{{}, mask & warp.alive};
  memcpy(lanes.values, warp.offered, sizeof lanes.values);
  wait(warp.barriers[mask], members);
  return lanes;
}

// For shfl's modes up, down, bfly and idx. -1 is a lane out of range.
static int source_lane(char mode, u32 given, u32 clamp) {
  const int own = self->number % 32, by = given % 32, segment = clamp >> 8 & 31;
  const int limit = (own & segment) | (clamp & 31 & ~segment);
  if (mode == 'u') return own - by >= limit ? own - by : -1;
  const int lane = mode == 'd' ? own + by : mode == 'b' ? own ^ by : (own & segment) | (by & ~segment);
  return lane <= limit ? lane : -1;
}

static void unflatten(u32 number, const u32* sizes, u32* index) {
  for (int axis = 0; axis < 3; number /= sizes[axis++]) index[axis] = number % sizes[axis];
}

static void (*kernel)(void**);
static void** arguments;

static void run_thread() {
  kernel(arguments);
  self->done = true, --self->block->alive;
  self->block->warps[self->number / 32].alive &= ~(1u << self->number % 32);
}

static void run_fibers(std::vector<Thread>& threads, char* stacks, size_t stack_bytes) {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks + (&thread - threads.data()) * stack_bytes, 0, stack_bytes};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, run_thread, 0);
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (Thread& thread : threads) {
      if (!thread.done) busy = true, self = &thread, swapcontext(&scheduler, &thread.context);
    }
  }
}

static long long run_grid(size_t static_shared, bool waits) {
  const u32* together = shape.cooperative ? shape.grid : shape.cluster;
  const u32 groups[3] = {shape.grid[0] / together[0], shape.grid[1] / together[1], shape.grid[2] / together[2]};
  const size_t shared_bytes = (static_shared + shape.shared) / 1024 * 1024 + 1024, stack_bytes = 1 << 18;
  std::vector<Thread> threads(product(together) * product(shape.block));
  // PTX holds shared addresses in 32 bits, so that memory lies low.
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* shared = mmap(nullptr, shared_bytes * product(together), PROT_READ | PROT_WRITE, flags | MAP_32BIT, -1, 0);
  void* stacks = mmap(nullptr, stack_bytes * threads.size(), PROT_READ | PROT_WRITE, flags, -1, 0);
  clock_ns = workspace[0] = 0;
  for (u32 group = 0; group < product(groups); ++group) {
    blocks.assign(product(together), {});
    for (size_t number = 0; number < threads.size(); ++number) {
      Thread& thread = threads[number];
      Block& block = blocks[number / product(shape.block)];
      thread.number = number % product(shape.block), thread.block = &block, thread.done = false;
      unflatten(thread.number, shape.block, thread.index);
      ++block.alive, block.warps[thread.number / 32].alive |= 1u << thread.number % 32;
      if (thread.number) continue;
      u32 origin[3];
      unflatten(group, groups, origin), unflatten(&block - blocks.data(), together, block.index);
      for (int axis = 0; axis < 3; ++axis) block.index[axis] += origin[axis] * together[axis];
      block.shared = u64(shared) + (&block - blocks.data()) * shared_bytes;
    }
    if (waits) run_fibers(threads, static_cast<char*>(stacks), stack_bytes);
    else for (Thread& thread : threads) self = &thread, kernel(arguments);
  }
  munmap(shared, shared_bytes * product(together)), munmap(stacks, stack_bytes * threads.size());
  return clock_ns;
}

// The entry that the mock calls. It gives the time that the kernel waited for on the GPU's clock.
#define RUN(function, static_shared, waits, ...)                                                       \
  extern "C" __attribute__((visibility("default"))) long long run(const Shape* given, void** values, void** table) { \
    const u32 fixed[3] = {__VA_ARGS__};                                                                \
    shape = *given, kernel = function, arguments = values, variables = table;                          \
    for (int axis = 0; axis < 3; ++axis) shape.cluster[axis] = std::max(shape.cluster[axis], fixed[axis]); \
    return run_grid(static_shared, waits);                                                             \
  }
