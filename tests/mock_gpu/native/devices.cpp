// Devices, contexts, errors, and the journal that tests read.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "mock.h"

namespace mock {
static thread_local int device;
static thread_local cudaError_t last_error;
static cudaError_t sticky_error;
static bool contexts[16];

std::recursive_mutex& mutex() {
  static auto& one = forever<std::recursive_mutex>();
  return one;
}

Ns now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

long long setting(const char* name, long long otherwise) {
  const char* text = getenv((std::string("MOCK_GPU_") + name).c_str());
  return text ? strtoll(text, nullptr, 0) : otherwise;
}

std::string state_path(const std::string& name) { return std::string(getenv("MOCK_GPU_STATE")) + "/" + name; }

std::string quoted(const std::string& text) { return '"' + text + '"'; }

void journal(const std::string& event, const std::string& fields) {
  const std::string line =
      "{\"event\": " + quoted(event) + ", \"pid\": " + std::to_string(getpid()) + (fields.empty() ? "" : ", ") + fields + "}\n";
  const int file = open(state_path("journal").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (write(file, line.data(), line.size()) < 0) perror("the mock GPU's journal");
  close(file);
}

int host_number() {
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return network.st_ino & 0xffffff;
}

int gpu_count() { return setting("COUNT", 2); }
int memory_clock_mhz(int gpu) { return gpu == 0 ? 2619 : 2500; }

// As the real runtime does, it reads the variable once.
static const std::vector<int>& visible() {
  static auto& gpus = []() -> std::vector<int>& {
    auto& found = forever<std::vector<int>>();
    const char* text = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !text && gpu < gpu_count(); ++gpu) found.push_back(gpu);
    for (char* end; text && isdigit(*text); text = end + (*end == ',')) {
      const int gpu = strtol(text, &end, 10);
      if (gpu >= gpu_count()) break;
      found.push_back(gpu);
    }
    if (setting("MIG", 0) && found.size() > 1) found.resize(1);  // CUDA takes one slice, while NVML counts every GPU
    return found;
  }();
  return gpus;
}

int gpu_of(int index) { return visible().at(index); }
int current_device() { return device; }
bool has_context(int index) { return contexts[index]; }
cudaError_t fail(cudaError_t error) { return error ? last_error = error : error; }
void break_context(cudaError_t error) { sticky_error = error; }

cudaError_t initialize() {
  static const pid_t first = getpid();
  if (first != getpid()) return cudaErrorInitializationError;  // CUDA does not survive a fork
  return visible().empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t use_context() {
  TRY(initialize());
  if (!std::exchange(contexts[device], true)) {
    journal("context", "\"gpu\": " + std::to_string(gpu_of(device)));
    close(creat(state_path("gpu" + std::to_string(gpu_of(device)) + "-" + std::to_string(getpid())).c_str(), 0600));
  }
  return sticky_error;
}

static cudaError_t check_device(int index) {
  TRY(initialize());
  return index >= 0 && index < (int)visible().size() ? cudaSuccess : cudaErrorInvalidDevice;
}
}  // namespace mock
using namespace mock;

extern "C" {
void mock_unsupported(const char* name) { journal("unsupported", "\"name\": " + quoted(name)); }

cudaError_t cudaGetLastError() { return sticky_error ? sticky_error : std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return sticky_error ? sticky_error : last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidSymbol: return "invalid device symbol";
    case cudaErrorNoKernelImageForDevice: return "no kernel image is available for execution on the device";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorCooperativeLaunchTooLarge: return "too many blocks in cooperative launch";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnjoined: return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    default: return "not supported by the mock GPU";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return strdup(("cudaError" + std::to_string(error)).c_str()); }

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  TRY(initialize());
  return *count = visible().size(), cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  TRY(initialize());
  return *index = device, cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  TRY(check_device(index));
  device = index;
  use_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int index) {
  TRY(check_device(index));
  *out = {};
  strcpy(out->name, "Mock GPU");
  memset(out->uuid.bytes, 0xa0 + gpu_of(index), sizeof out->uuid.bytes);
  const int host = host_number();  // no two GPUs in the world share a UUID
  memcpy(out->uuid.bytes + 12, &host, sizeof host);
  out->pciBusID = 0x10 + gpu_of(index);
  out->major = setting("CAPABILITY", 90) / 10, out->minor = setting("CAPABILITY", 90) % 10;
  out->totalGlobalMem = setting("MEMORY", 8LL << 30);
  out->l2CacheSize = 1 << 20;
  out->memoryBusWidth = 5120;
  out->multiProcessorCount = kSms;
  out->warpSize = out->maxBlocksPerMultiProcessor = 32;
  out->sharedMemPerBlock = kPlainShared;
  out->sharedMemPerBlockOptin = kMostShared;
  out->sharedMemPerMultiprocessor = kMostShared + 1024;
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
  out->maxThreadsDim[2] = 64;
  out->maxThreadsPerMultiProcessor = kThreadsPerSm;
  out->maxGridSize[0] = INT32_MAX;
  out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  out->regsPerBlock = out->regsPerMultiprocessor = 65536;
  out->unifiedAddressing = out->cooperativeLaunch = out->clusterLaunch = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  cudaDeviceProp card;
  TRY(cudaGetDeviceProperties(&card, index));
  std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMemoryClockRate, 1000 * memory_clock_mhz(gpu_of(index))},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrGlobalMemoryBusWidth, card.memoryBusWidth},
      {cudaDevAttrMultiProcessorCount, kSms},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, kThreadsPerSm},
      {cudaDevAttrMaxSharedMemoryPerBlock, kPlainShared},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMostShared},
      {cudaDevAttrMaxRegistersPerBlock, card.regsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrCooperativeLaunch, 1},
  };
  return *value = known[attribute], cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
  TRY(check_device(index));
  snprintf(text, size, "0000:%02x:00.0", 0x10 + gpu_of(index));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaProfilerStart() { return journal("profiler start"), cudaSuccess; }
cudaError_t cudaProfilerStop() { return journal("profiler stop"), cudaSuccess; }
}
