// NCCL, under the real ProcessGroupNCCL. Messages are files, which a thread moves while the stream waits.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "mock.h"

using namespace mock;

struct ncclComm {
  std::string id;
  int rank, size, splits = 0;
  std::atomic<bool> aborted{false}, link_is_down{false};
  std::map<int, long> sent, received;

  std::string path(int from, int to, long number) const {
    return state_path(id + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
  }

  void put(int to, const void* data, size_t bytes) {
    const std::string whole = path(rank, to, sent[to]++), partial = whole + "~";
    FILE* file = fopen(partial.c_str(), "wb");
    fwrite(data, 1, bytes, file);
    fclose(file);
    rename(partial.c_str(), whole.c_str());
  }

  // With MOCK_GPU_LINK_DOWN=RANK the link fails after some messages. Only that rank's network card reports it.
  void take(int from, void* data, size_t bytes) {
    if (setting("LINK_DOWN", -1) >= 0 && received[from] >= setting("LINK_DOWN_AFTER", 5)) {
      for (link_is_down = rank == setting("LINK_DOWN", -1); !aborted;) usleep(1000);
      return;
    }
    const std::string name = path(from, rank, received[from]++);
    FILE* file;
    while (!(file = fopen(name.c_str(), "rb"))) {
      if (aborted) return;
      usleep(50);
    }
    if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) journal("unsupported", "\"name\": \"ranks that disagree on a size\"");
    fclose(file);
    unlink(name.c_str());
  }

  // Each rank is sent `bytes` from its own multiple of `step`, and all that arrives is put in order.
  void exchange(const void* from, size_t step, void* to, size_t bytes) {
    for (int other = 0; other < size; ++other) put(other, static_cast<const char*>(from) + other * step, bytes);
    for (int other = 0; other < size; ++other) take(other, static_cast<char*>(to) + other * bytes, bytes);
  }
};

namespace {
struct Bfloat16 {
  unsigned short bits;
  explicit Bfloat16(double value) {
    const unsigned wide = __builtin_bit_cast(unsigned, float(value));
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator double() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

template <class T, class Wide>
void fold(const char* parts, void* out, size_t count, int ranks, ncclRedOp_t op) {
  const T* values = reinterpret_cast<const T*>(parts);
  for (size_t index = 0; index < count; ++index) {
    Wide total = Wide(values[index]);
    for (int rank = 1; rank < ranks; ++rank) {
      const Wide next = Wide(values[rank * count + index]);
      total = op == ncclProd ? total * next : op == ncclMax ? std::max(total, next) : op == ncclMin ? std::min(total, next) : total + next;
    }
    static_cast<T*>(out)[index] = T(op == ncclAvg ? total / ranks : total);
  }
}

struct Type {
  size_t bytes;
  void (*fold)(const char*, void*, size_t, int, ncclRedOp_t);
};
const Type kTypes[] = {  // in the order of ncclDataType_t
    {1, fold<int8_t, long>}, {1, fold<uint8_t, long>}, {4, fold<int, long>}, {4, fold<unsigned, long>},
    {8, fold<long, long>}, {8, fold<size_t, size_t>}, {2, fold<_Float16, double>}, {4, fold<float, double>},
    {8, fold<double, double>}, {2, fold<Bfloat16, double>}, {1, nullptr}, {1, nullptr}};

thread_local int group_depth;
thread_local std::vector<std::function<void()>> sends, receives;

ncclResult_t post(const char* name, cudaStream_t stream, std::function<void()> job) {
  return enqueue(stream, {std::string("ncclDevKernel_") + name, 0, nullptr, 0, job}) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t reduce(const char* name, const void* from, size_t step, void* to, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm* comm, cudaStream_t stream) {
  const Type& facts = kTypes[type];
  if (!facts.fold) return ncclInvalidArgument;
  return post(name, stream, [=] {
    std::vector<char> parts(count * facts.bytes * comm->size);
    comm->exchange(from, step * facts.bytes, parts.data(), count * facts.bytes);
    if (to) facts.fold(parts.data(), to, count, comm->size, op);
  });
}
}  // namespace

extern "C" {
ncclResult_t ncclGetVersion(int* version) { return *version = setting("NCCL_VERSION", NCCL_VERSION_CODE), ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t error) {
  return error == ncclRemoteError ? "remote process exited or there was a network error" : "an error of the mock NCCL";
}
const char* ncclGetLastError(ncclComm_t) {
  return setting("LINK_DOWN", -1) < 0 ? "" : "NET/IB: Got completion from peer 10.77.0.9<40001> with status=12";
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return *error = comm->link_is_down ? ncclRemoteError : ncclSuccess, ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return comm->aborted = true, ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return finish_jobs(), ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "nccl%d.%lld", getpid(), now());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  *comm = new ncclComm{id.internal, rank, size};
  const int own = 16 * host_number() + gpu_of(current_device());
  std::vector<int> gpus(size);
  (*comm)->exchange(&own, 0, gpus.data(), sizeof own);
  return std::set<int>(gpus.begin(), gpus.end()).size() < gpus.size() ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  finish_jobs();
  const std::pair<int, int> own{color, key};
  std::vector<std::pair<int, int>> all(comm->size);
  comm->exchange(&own, 0, all.data(), sizeof own);
  const int size = std::count_if(all.begin(), all.end(), [&](auto other) { return other.first == color; });
  const int rank = std::count_if(all.begin(), all.end(), [&](auto other) { return other.first == color && other.second < key; });
  const std::string id = comm->id + "." + std::to_string(++comm->splits) + "." + std::to_string(color);
  return *out = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{id, rank, size}, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

// One thread runs the jobs in order, so a group's sends go before its receives.
ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto* calls : {&sends, &receives}) {
    for (const auto& call : std::exchange(*calls, {})) call();
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  sends.push_back([=] { post("Send", stream, [=] { comm->put(to, data, count * kTypes[type].bytes); }); });
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  receives.push_back([=] { post("Recv", stream, [=] { comm->take(from, data, count * kTypes[type].bytes); }); });
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce("AllReduce", from, 0, to, count, type, op, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduce("Reduce", from, 0, root == comm->rank ? to : nullptr, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce("ReduceScatter", from, count, to, count, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return post("AllGather", stream, [=] { comm->exchange(from, 0, to, count * kTypes[type].bytes); });
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return post("AlltoAll", stream, [=] { comm->exchange(from, bytes, to, bytes); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return post("Broadcast", stream, [=] {
    for (int other = 0; comm->rank == root && other < comm->size; ++other) comm->put(other, from, bytes);
    comm->take(root, to, bytes);
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
}
