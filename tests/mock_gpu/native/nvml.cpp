// NVML, under the real pynvml. A handle is the GPU's number plus one.
#include <signal.h>

#include <cstring>
#include <filesystem>

#include "mock.h"

using namespace mock;
enum Status { kSuccess = 0, kNotSupported = 3, kNotFound = 6, kInsufficientSize = 7 };
constexpr int kMemoryClock = 2, kPowerInstant = 186;
struct FieldValue {
  unsigned field, scope;
  long long timestamp, latency;
  int type, status;
  unsigned long long value;
};
struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
};

extern "C" {
Status nvmlInitWithFlags() { return kSuccess; }
Status nvmlInit_v2() { return kSuccess; }
Status nvmlInit() { return kSuccess; }
Status nvmlShutdown() { return kSuccess; }
Status nvmlSystemGetDriverVersion(char* text) { return strcpy(text, "580.0"), kSuccess; }
Status nvmlSystemGetCudaDriverVersion(int* version) { return *version = CUDART_VERSION, kSuccess; }
Status nvmlDeviceGetCount_v2(unsigned* count) { return *count = gpu_count(), kSuccess; }
Status nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { return *handle = index + 1, kSuccess; }
Status nvmlDeviceGetName(long, char* text) { return strcpy(text, "Mock GPU"), kSuccess; }
Status nvmlDeviceGetTemperature(long, int, unsigned* celsius) { return *celsius = 50, kSuccess; }
Status nvmlDeviceGetMaxClockInfo(long, int, unsigned* mhz) { return *mhz = 1980, kSuccess; }
Status nvmlDeviceGetCurrentClocksEventReasons(long, unsigned long long* reasons) { return *reasons = setting("THROTTLE", 0), kSuccess; }

// With MOCK_GPU_NUMA, each GPU has a node of its own, and the cores are dealt out among those.
Status nvmlDeviceGetMemoryAffinity(long handle, unsigned words, unsigned long* nodes, int) {
  memset(nodes, 0, words * sizeof *nodes);
  return *nodes = 1ul << (setting("NUMA", 0) ? handle - 1 : 0), kSuccess;
}

Status nvmlDeviceGetCpuAffinity(long handle, unsigned words, unsigned long* cpus) {
  memset(cpus, 0, words * sizeof *cpus);
  for (unsigned cpu = 0; cpu < 64 * words; ++cpu) {
    if (!setting("NUMA", 0) || cpu % gpu_count() == handle - 1) cpus[cpu / 64] |= 1ul << cpu % 64;
  }
  return kSuccess;
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, long* handle) {
  if (strlen(uuid) != 40 || strncmp(uuid, "GPU-a", 5)) return kNotFound;
  return *handle = uuid[5] - '0' + 1, kSuccess;
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char* address, long* handle) {
  return *handle = strtol(strchr(address, ':') + 1, nullptr, 16) - 0x10 + 1, kSuccess;
}

Status nvmlDeviceGetClockInfo(long handle, int clock, unsigned* mhz) {
  return *mhz = clock == kMemoryClock ? memory_clock_mhz(handle - 1) : setting("THROTTLE", 0) ? 1200 : 1980, kSuccess;
}

// The mean of the last second, which still holds the idle time before a case.
Status nvmlDeviceGetPowerUsage(long, unsigned* milliwatts) { return *milliwatts = 90000, kSuccess; }

Status nvmlDeviceGetFieldValues(long handle, int count, FieldValue* fields) {
  for (FieldValue* each = fields; each != fields + count; ++each) {
    each->status = each->field == kPowerInstant && setting("INSTANT_POWER", 1) ? kSuccess : kNotSupported;
    each->type = 1, each->value = 300000 + 1000 * (handle - 1);
  }
  return kSuccess;
}

Status nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, ProcessInfo* out) {
  std::vector<unsigned> pids;
  for (const auto& entry : std::filesystem::directory_iterator(state_path(""))) {
    int gpu, pid;
    if (sscanf(entry.path().filename().c_str(), "gpu%d-%d", &gpu, &pid) == 2 && gpu == handle - 1 && !kill(pid, 0)) pids.push_back(pid);
  }
  const unsigned room = *count;
  *count = pids.size();
  if (room < pids.size()) return kInsufficientSize;
  for (const unsigned pid : pids) *out++ = {pid};
  return kSuccess;
}

Status nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return *count = 0, kSuccess; }  // torch's, out of memory
}
