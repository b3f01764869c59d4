// Launches, and the runtime's side of what nvcc builds. The __cuda calls are those that crt/host_runtime.h declares.
#include <dlfcn.h>
#include <fatbinary_section.h>
#include <setjmp.h>
#include <signal.h>

#include <cstring>
#include <map>
#include <utility>

#include "mock.h"

namespace mock {
Hooks hooks;
static sigjmp_buf way_out;
static auto& functions = forever<std::map<const void*, CUfunc_st*>>();
static auto& variables = forever<std::map<const void*, std::pair<Module*, std::string>>>();
struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
static thread_local std::vector<Configuration> configurations;

int module_number(Module* module) {
  if (module->number < 0) module->number = hooks.load(module->image);
  return module->number;
}

cudaError_t prepare(CUfunc_st* function) {
  if (function->is_compiled || !function->module->runs) return cudaSuccess;
  TRY(cudaError_t(hooks.compile(module_number(function->module), function->name.c_str(), &function->compiled)));
  return function->is_compiled = true, cudaSuccess;
}

// A bad address or a trap breaks the context, as it does on a GPU.
static void run(CUfunc_st* function, const Shape& shape, void** arguments) {
  struct sigaction ours = {}, on_fault, on_trap;
  ours.sa_handler = [](int signal) { siglongjmp(way_out, signal); };
  sigaction(SIGSEGV, &ours, &on_fault), sigaction(SIGILL, &ours, &on_trap);
  finish_jobs();
  if (const int signal = sigsetjmp(way_out, 1)) break_context(signal == SIGSEGV ? cudaErrorIllegalAddress : cudaErrorLaunchFailure);
  else function->cost = function->compiled.run(&shape, arguments, function->compiled.variables);
  sigaction(SIGSEGV, &on_fault, nullptr), sigaction(SIGILL, &on_trap, nullptr);
}

static std::string listed(const unsigned* sizes) {
  return "[" + std::to_string(sizes[0]) + ", " + std::to_string(sizes[1]) + ", " + std::to_string(sizes[2]) + "]";
}

static cudaError_t check_shape(const CUfunc_st* function, const Shape& shape) {
  const size_t threads = size_t(shape.block[0]) * shape.block[1] * shape.block[2];
  const size_t blocks = size_t(shape.grid[0]) * shape.grid[1] * shape.grid[2];
  if (!threads || threads > 1024 || !blocks || shape.grid[1] > 65535 || shape.grid[2] > 65535) return cudaErrorInvalidConfiguration;
  if (threads > function->compiled.max_threads || shape.shared > function->dynamic_shared) return cudaErrorInvalidValue;
  for (int axis = 0; axis < 3; ++axis) {
    if (shape.grid[axis] % shape.cluster[axis]) return cudaErrorInvalidClusterSize;
  }
  const size_t at_once = kSms * std::min<size_t>(32, kThreadsPerSm / threads);
  return shape.cooperative && blocks > at_once ? cudaErrorCooperativeLaunchTooLarge : cudaSuccess;
}

cudaError_t launch(CUfunc_st* function, const Shape& shape, cudaStream_t stream, void** arguments) {
  TRY(use_context());
  const bool is_elsewhere = resolve(stream)->device != current_device() || (function->device >= 0 && function->device != current_device());
  TRY(is_elsewhere ? cudaErrorInvalidResourceHandle : check_use(resolve(stream)));
  if (function->name == "kernrig_gate") {  // it waits for the host, so it cannot be run on the host's thread
    const auto number = [&](int index) { return *static_cast<long long*>(arguments[index]); };
    TRY(enqueue(stream, {function->name, number(2), reinterpret_cast<long long*>(number(0)), number(1)}));
    return getenv("CUDA_LAUNCH_BLOCKING") ? cudaStreamSynchronize(stream) : cudaSuccess;
  }
  if (!function->module->runs) return enqueue(stream, {"library kernel", 1500});
  TRY(prepare(function));
  TRY(check_shape(function, shape));
  journal("launch", "\"name\": " + quoted(function->name) + ", \"grid\": " + listed(shape.grid) + ", \"block\": " +
                        listed(shape.block) + ", \"cluster\": " + listed(shape.cluster) + ", \"shared\": " +
                        std::to_string(shape.shared) + ", \"cooperative\": " + (shape.cooperative ? "true" : "false"));
  if (!is_held(stream)) run(function, shape, arguments);
  return enqueue(stream, {function->name, 2000 + function->cost});
}

static CUfunc_st* function_of(const void* stub) {
  static Module unknown{nullptr, false};
  LOCKED;
  CUfunc_st*& function = functions[stub];
  return function ? function : function = new CUfunc_st{&unknown};
}

static Shape shape_of(dim3 grid, dim3 block, size_t shared, bool cooperative = false) {
  return {{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, {1, 1, 1}, unsigned(shared), cooperative};
}
}  // namespace mock
using namespace mock;

extern "C" {
void mock_set_hooks(const Hooks* given) { hooks = *given; }

void** __cudaRegisterFatBinary(void* wrapper) {
  Dl_info owner;
  const bool is_a_librarys = dladdr(wrapper, &owner) && strstr(owner.dli_fname, "/site-packages/");
  return reinterpret_cast<void**>(new Module{static_cast<__fatBinC_Wrapper_t*>(wrapper)->data, !is_a_librarys});
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(Module* module, const void* stub, char*, const char* name) {
  LOCKED;
  if (module->runs) functions[stub] = new CUfunc_st{module, name};
}

void __cudaRegisterVar(Module* module, const void* shadow, char*, const char* name) {
  LOCKED;
  if (module->runs) variables[shadow] = {module, name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return configurations.push_back({grid, block, shared, stream}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  const Configuration& last = configurations.back();
  *grid = last.grid, *block = last.block, *shared = last.shared, *stream = last.stream;
  return configurations.pop_back(), cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return launch(function_of(stub), shape_of(grid, block, shared), stream, arguments);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

cudaError_t __cudaLaunchKernel_ptsz(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream ? stream : cudaStreamPerThread);
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return launch(function_of(stub), shape_of(grid, block, shared, true), stream, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  Shape shape = shape_of(config->gridDim, config->blockDim, config->dynamicSmemBytes);
  for (const cudaLaunchAttribute* each = config->attrs; each != config->attrs + config->numAttrs; ++each) {
    if (each->id == cudaLaunchAttributeCooperative) shape.cooperative = each->val.cooperative;
    if (each->id == cudaLaunchAttributeClusterDimension) memcpy(shape.cluster, &each->val.clusterDim, sizeof shape.cluster);
  }
  return launch(function_of(stub), shape, config->stream, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return fail(cudaError_t(cuFuncSetAttribute(function_of(stub), CUfunction_attribute(attribute), value)));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024, out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = setting("CAPABILITY", 90);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** address, const void* shadow) {
  TRY(use_context());
  const auto found = variables.find(shadow);
  size_t size;
  if (found == variables.end()) return fail(cudaErrorInvalidSymbol);
  *address = hooks.variable(module_number(found->second.first), found->second.second.c_str(), &size);
  return fail(*address ? cudaSuccess : cudaErrorInvalidSymbol);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* shadow, const void* from, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
  void* address;
  TRY(cudaGetSymbolAddress(&address, shadow));
  return cudaMemcpyAsync(static_cast<char*>(address) + offset, from, size, kind, stream);
}

cudaError_t cudaMemcpyToSymbol(const void* shadow, const void* from, size_t size, size_t offset, cudaMemcpyKind kind) {
  return cudaMemcpyToSymbolAsync(shadow, from, size, offset, kind, nullptr);
}
}
