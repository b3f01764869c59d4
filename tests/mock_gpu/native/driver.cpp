// The driver's API, for CuPy, Triton and cuda-bindings. Its error codes are the runtime's numbers.
#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <fstream>
#include <iterator>

#include "mock.h"

using namespace mock;
#define DRIVER_TRY(call) \
  if (cudaError_t failed = (call)) return CUresult(failed)

static CUresult launched(cudaError_t error) {
  if (error) cudaGetLastError();  // the driver leaves nothing for the runtime to report
  return error == cudaErrorInvalidConfiguration ? CUDA_ERROR_INVALID_VALUE : CUresult(error);
}

extern "C" {
void mock_unsupported(const char* name);

// NVIDIA's static runtime needs these undocumented tables. NVRTC asks for one, and needs the symbol to be there.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  mock_unsupported("cuGetExportTable");
  return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED;
}

// Callers take a null for a broken driver, so what is not here is a function that fails.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return mock_unsupported("a driver entry point"), CUDA_ERROR_NOT_SUPPORTED; };
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaError_t(cuGetProcAddress(name, function, 0, 0, nullptr));
}

CUresult cuInit(unsigned) { return journal("cuInit"), CUresult(initialize()); }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** text) { return *text = cudaGetErrorName(cudaError_t(error)), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUresult(initialize()); }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device(), CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = has_context(current_device()) ? CUcontext(size_t(current_device()) + 1) : nullptr, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return *flags = 0, *active = has_context(device), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(out) = address;
  return is_allocated(reinterpret_cast<void*>(address)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  DRIVER_TRY(use_context());
  if (!std::memcmp(image, ELFMAG, SELFMAG)) {  // a cubin runs only within its own generation, and on no earlier GPU
    const Elf64_Ehdr* header = static_cast<const Elf64_Ehdr*>(image);
    const int built = (header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) & 0xff;
    const int own = setting("CAPABILITY", 90);
    if (built / 10 != own / 10 || built > own) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  Module* module = new Module{image, true};
  module_number(module);  // now, while the image is there
  return *out = reinterpret_cast<CUmodule>(module), CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* out, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(out, std::string(std::istreambuf_iterator<char>(file), {}).data());
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  DRIVER_TRY(use_context());
  *out = new CUfunc_st{reinterpret_cast<Module*>(module), name, current_device()};
  return (*out)->name == "kernrig_gate" ? CUDA_SUCCESS : launched(prepare(*out));
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  size_t found = 0;
  *address = CUdeviceptr(hooks.variable(reinterpret_cast<Module*>(module)->number, name, &found));
  if (size) *size = found;
  return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = function->compiled.max_threads;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) *value = function->dynamic_shared;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > kMostShared) return CUDA_ERROR_INVALID_VALUE;
  return function->dynamic_shared = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void** arguments, void**) {
  return launched(launch(function, {{gx, gy, gz}, {bx, by, bz}, {1, 1, 1}, shared}, stream, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void**) {
  Shape shape{{c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ}, {1, 1, 1}, c->sharedMemBytes};
  for (const CUlaunchAttribute* each = c->attrs; each != c->attrs + c->numAttrs; ++each) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) shape.cooperative = each->value.cooperative;
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) memcpy(shape.cluster, &each->value.clusterDim, sizeof shape.cluster);
  }
  return launched(launch(function, shape, c->hStream, arguments));
}
}
