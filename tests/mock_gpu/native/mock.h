// What the parts of the mock GPU share. Device memory is host memory, and data moves as soon as work is queued.
// Streams only keep order and account for made-up time.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace mock {
using Ns = long long;
constexpr int kSms = 4, kThreadsPerSm = 2048, kPlainShared = 48 << 10, kMostShared = 227 << 10;
constexpr double kBytesPerNs = 3000;

// Never destroyed, since libraries call in while the process exits.
template <class T> T& forever() { return *new T; }
std::recursive_mutex& mutex();
#define LOCKED std::lock_guard<std::recursive_mutex> locked(mock::mutex())
#define TRY(call) \
  if (cudaError_t failed = (call)) return mock::fail(failed)

// devices.cpp
Ns now();
long long setting(const char* name, long long otherwise);
std::string state_path(const std::string& name);
void journal(const std::string& event, const std::string& fields = "");
std::string quoted(const std::string& text);
int host_number();  // each network namespace stands for a machine
int gpu_count();
int memory_clock_mhz(int gpu);
int gpu_of(int device);  // its number without CUDA_VISIBLE_DEVICES
int current_device();
bool has_context(int device);
cudaError_t fail(cudaError_t error);  // also makes it the thread's last error
cudaError_t initialize();
cudaError_t use_context();
void break_context(cudaError_t error);

// memory.cpp
bool is_allocated(const void* address);

// streams.cpp
struct Work {
  std::string name;  // empty for an event
  Ns cost = 0;
  const volatile long long* gate = nullptr;  // it ends when this reaches the ticket, or else after `cost`
  long long ticket = 0;
  std::function<void()> job;  // runs on another thread, and the work ends with it
};
struct Step {
  Work work;
  CUstream_st* stream;
  std::vector<std::shared_ptr<Step>> after;
  Ns queued, start = -1, end = -1;
  std::atomic<Ns> job_end{-1};
};
struct Graph {
  unsigned long long id;
  std::vector<Work> work;
  bool broken = false;
};
}  // namespace mock

struct CUstream_st {
  int device;
  std::string kind;  // default, per-thread, blocking or non-blocking
  std::shared_ptr<mock::Step> last;
  mock::Graph* capture = nullptr;
  bool unjoined = false;
};

namespace mock {
CUstream_st* resolve(cudaStream_t handle);
std::vector<CUstream_st*>& all_streams();
cudaError_t enqueue(cudaStream_t handle, const Work& work);
void advance();
bool is_held(cudaStream_t handle);  // behind a closed gate or in a capture, where nobody reads the answers
void finish_jobs();

// graphs.cpp
cudaError_t check_use(CUstream_st* stream);  // of the default stream, while a blocking one is captured
cudaError_t check_unsafe_call();

// launches.cpp
struct Module {
  const void* image;
  bool runs;  // a library's own kernels are launched, and do nothing
  int number = -1;
};
struct Shape {
  unsigned grid[3], block[3], cluster[3], shared, cooperative;
};
using Run = Ns (*)(const Shape*, void** arguments, void** variables);
struct Compiled {
  Run run;
  void** variables;
  int max_threads;
};
struct Hooks {
  int (*load)(const void* image);
  int (*compile)(int module, const char* name, Compiled* out);
  void* (*variable)(int module, const char* name, size_t* size);
};
extern Hooks hooks;
int module_number(Module* module);

// cupti.cpp
void trace(const Step& step);
}  // namespace mock

struct CUfunc_st {
  mock::Module* module;
  std::string name;
  int device = -1;  // -1: every device has it
  int dynamic_shared = mock::kPlainShared;
  bool is_compiled = false;
  mock::Compiled compiled{nullptr, nullptr, 1024};
  mock::Ns cost = 0;  // of its last run
};

namespace mock {
cudaError_t prepare(CUfunc_st* function);
cudaError_t launch(CUfunc_st* function, const Shape& shape, cudaStream_t stream, void** arguments);
}  // namespace mock
