// Compiled with a host function, to call it from Python and to tell whatever went wrong inside it.
#include <setjmp.h>
#include <stdio.h>

#include <exception>
#include <type_traits>
#include <utility>

#define KERNRIG_EXPORT extern "C" __attribute__((visibility("default")))

static cudaError_t kernrig_failed_launch;
static thread_local jmp_buf* kernrig_way_back;
static char kernrig_message[1000];

// The linker sends each launch through here, since the function may read and drop the error itself.
// Names are pasted at once, because per-thread streams make each of them a macro for its _ptsz twin.
#define KERNRIG_FORWARD(real, wrap, parameters, arguments)     \
  extern "C" cudaError_t real parameters;                      \
  extern "C" cudaError_t wrap parameters {                     \
    const cudaError_t error = real arguments;                  \
    if (!kernrig_failed_launch) kernrig_failed_launch = error; \
    return error;                                              \
  }
#define KERNRIG_WATCH(name)                                                                                 \
  KERNRIG_FORWARD(__real_##name, __wrap_##name,                                                             \
                  (const void* kernel, dim3 grid, dim3 block, void** values, size_t shared, cudaStream_t on), \
                  (kernel, grid, block, values, shared, on))
#define KERNRIG_WATCH_EXTENDED(name)                                                                    \
  KERNRIG_FORWARD(__real_##name, __wrap_##name, (const void* config, const void* kernel, void** values), \
                  (config, kernel, values))

KERNRIG_WATCH(cudaLaunchKernel)
KERNRIG_WATCH(cudaLaunchKernel_ptsz)
KERNRIG_WATCH(__cudaLaunchKernel)
KERNRIG_WATCH(__cudaLaunchKernel_ptsz)
KERNRIG_WATCH(cudaLaunchCooperativeKernel)
KERNRIG_WATCH(cudaLaunchCooperativeKernel_ptsz)
KERNRIG_WATCH_EXTENDED(cudaLaunchKernelExC)
KERNRIG_WATCH_EXTENDED(cudaLaunchKernelExC_ptsz)

// Error-checking macros usually call exit(), which would take the worker and the reason with it.
extern "C" void __real_exit(int);
extern "C" void __wrap_exit(int code) {
  if (!kernrig_way_back) __real_exit(code);
  snprintf(kernrig_message, sizeof kernrig_message, "it called exit(%d)", code);
  _longjmp(*kernrig_way_back, 1);
}

template <class Call, class Function> struct kernrig_returned;
template <class Call, class... P> struct kernrig_returned<Call, void(P...)> {
  typedef decltype(Call()(std::declval<P>()...)) type;
};

template <class P> P&& kernrig_take(void* value) {
  return static_cast<P&&>(*static_cast<typename std::remove_reference<P>::type*>(value));
}

// Gives what the function returns if that is an enum, which may be a status, and otherwise 0.
template <class R, class... P, class Call, size_t... I>
long long kernrig_unpack(Call call, void** values, std::index_sequence<I...>, std::true_type) {
  return static_cast<long long>(call(kernrig_take<P>(values[I])...));
}
template <class R, class... P, class Call, size_t... I>
long long kernrig_unpack(Call call, void** values, std::index_sequence<I...>, std::false_type) {
  call(kernrig_take<P>(values[I])...);
  return 0;
}

static const char* kernrig_failure(const char* how) {
  static char text[sizeof kernrig_message + 200];
  const cudaError_t last = cudaGetLastError();
  const cudaError_t error = kernrig_failed_launch ? kernrig_failed_launch : last;
  if (!error && !how) return nullptr;
  if (!error) return how;
  snprintf(text, sizeof text, "%s: %s%s%s", kernrig_failed_launch ? "a launch failed" : "a CUDA call failed",
           cudaGetErrorString(error), how ? "; " : "", how ? how : "");
  return text;
}

// Gives null, or what went wrong.
template <class R, class... P, class Call>
const char* kernrig_run(R (*)(P...), Call call, void** values, long long* returned) {
  jmp_buf way_back;
  const char* volatile how = kernrig_message;
  kernrig_failed_launch = cudaSuccess;
  if (!_setjmp(way_back)) {
    kernrig_way_back = &way_back;
    try {
      *returned = kernrig_unpack<R, P...>(call, values, std::index_sequence_for<P...>(), std::is_enum<R>());
      how = nullptr;
    } catch (const std::exception& error) {
      snprintf(kernrig_message, sizeof kernrig_message, "it threw an exception: %s", error.what());
    } catch (...) {
      snprintf(kernrig_message, sizeof kernrig_message, "it threw an exception");
    }
  }
  kernrig_way_back = nullptr;
  if (how) fflush(nullptr);
  return kernrig_failure(how);
}

// Launches a kernel of this library, which shares its variables with `setup`. `sizes` has the grid, the block and the
// cluster, which is 0 if there is none.
KERNRIG_EXPORT int kernrig_launch(const void* kernel, const unsigned* sizes, size_t shared, int cooperative,
                                  cudaStream_t stream, void** values) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (sizes[6]) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {sizes[6], sizes[7], sizes[8]};
  }
  const cudaLaunchConfig_t config = {
      dim3(sizes[0], sizes[1], sizes[2]), dim3(sizes[3], sizes[4], sizes[5]), shared, stream, attributes, count};
  return cudaLaunchKernelExC(&config, kernel, values);
}

// Opts in to a kernel's dynamic shared memory, and to a cluster of more blocks than every GPU has.
KERNRIG_EXPORT int kernrig_configure(const void* kernel, int shared, int has_large_cluster) {
  const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  if (error || !has_large_cluster) return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

KERNRIG_EXPORT const char* kernrig_error_text(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }

#ifdef KERNRIG_CUBLAS
#include <cublas_v2.h>
KERNRIG_EXPORT int kernrig_cublas_handle(cublasHandle_t* handle, cudaStream_t stream) {
  const cublasStatus_t status = cublasCreate(handle);
  return status ? status : cublasSetStream(*handle, stream);
}
#endif
