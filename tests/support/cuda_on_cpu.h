// Enough of CUDA to run simple kernels on the CPU, for their answers only. Blocks run one after another, and each
// thread is a fiber that runs until it has to wait, so a missing barrier gives a wrong answer every time.
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

using __half = _Float16;
struct __nv_bfloat16 { unsigned short bits; };
struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
struct Fiber { ucontext_t context; std::vector<char> stack; Dim index; bool done; };
struct Barrier { unsigned arrived, round; };

static ucontext_t scheduler;
static std::vector<Fiber> fibers;
static unsigned current;
static Barrier block_barrier, warp_barriers[32];
static std::function<void()> body;
static std::vector<long double> dynamic_shared;

static void wait(Barrier& barrier, unsigned threads) {
  const unsigned round = barrier.round;
  if (++barrier.arrived == threads) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&fibers[current].context, &scheduler);
}

static void run_thread() {
  body();
  fibers[current].done = true;
}

static void run_block() {
  for (unsigned i = 0; i < fibers.size(); ++i) {
    Fiber& fiber = fibers[i];
    fiber.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / (blockDim.x * blockDim.y)};
    fiber.done = false;
    fiber.stack.resize(1 << 15);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_thread, 0);
  }
  for (bool busy = true; std::exchange(busy, false);) {
    for (current = 0; current < fibers.size(); ++current) {
      if (fibers[current].done) continue;
      busy = true;
      threadIdx = fibers[current].index;
      swapcontext(&scheduler, &fibers[current].context);
    }
  }
}

// As cuLaunchKernel does, takes each parameter's own number of bytes from the address that it is given.
template <class... P, std::size_t... I>
void call(void (*kernel)(P...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<P*>(arguments[I])...);
}

template <class... P>
void launch(void (*kernel)(P...), const unsigned* sizes, void** arguments) {
  gridDim = {sizes[0], sizes[1], sizes[2]};
  blockDim = {sizes[3], sizes[4], sizes[5]};
  dynamic_shared.assign(sizes[6] / sizeof(long double) + 1, 0);
  fibers.resize(blockDim.x * blockDim.y * blockDim.z);
  body = [=] { call(kernel, arguments, std::index_sequence_for<P...>{}); };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
}
}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::fibers.size()); }

template <class T>
T __shfl_down_sync(unsigned, T value, unsigned offset) {
  static T offered[1024];
  const unsigned thread = emulator::current;
  offered[thread] = value;
  emulator::wait(emulator::warp_barriers[thread / 32], 32);
  if (thread % 32 + offset < 32) value = offered[thread + offset];
  emulator::wait(emulator::warp_barriers[thread / 32], 32);
  return value;
}

template <class T>
T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }
