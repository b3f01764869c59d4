// CUPTI's activity records, under the real Kineto. There are no counters.
#include <cupti.h>

#include <chrono>
#include <cstring>
#include <utility>

#include "mock.h"

namespace mock {
using Record = CUpti_ActivityKernel10;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static CUpti_TimestampCallbackFunc callers_clock;
static auto& records = forever<std::vector<Record>>();
static bool tracing;
static Ns began;
static uint64_t callers_began;
static uint8_t* buffer;
static size_t buffer_size;

static uint64_t callers_now() {
  return callers_clock ? callers_clock() : std::chrono::system_clock::now().time_since_epoch().count();
}

void trace(const Step& step) {
  static uint32_t correlation;
  if (!tracing) return;
  size_t most;
  if (!buffer) request_buffer(&buffer, &buffer_size, &most);  // Kineto flushes only once it has been asked for one
  Record& record = records.emplace_back();
  record.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  record.name = strdup(step.work.name.c_str());
  record.start = step.start, record.end = step.end;
  record.deviceId = step.stream->device, record.streamId = 7, record.correlationId = ++correlation;
  record.gridX = record.gridY = record.gridZ = record.blockX = record.blockY = record.blockZ = 1;
}
}  // namespace mock
using namespace mock;

extern "C" {
CUptiResult cuptiGetVersion(uint32_t* version) { return *version = CUPTI_API_VERSION, CUPTI_SUCCESS; }
CUptiResult cuptiGetResultString(CUptiResult, const char** text) { return *text = "the mock GPU has no counters", CUPTI_SUCCESS; }
CUptiResult cuptiProfilerInitialize(void*) { return CUPTI_ERROR_NOT_SUPPORTED; }
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) { return callers_clock = clock, CUPTI_SUCCESS; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) { return *count = 0, CUPTI_SUCCESS; }

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
  journal("cupti");
  return request_buffer = request, complete_buffer = complete, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return CUPTI_SUCCESS;
  advance();
  tracing = true, began = now(), callers_began = callers_now();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  advance();
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) tracing = false;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  LOCKED;
  advance();
  if (!buffer) return CUPTI_SUCCESS;
  const double rate = double(callers_now() - callers_began) / (now() - began);  // the caller's clock may count cycles
  size_t used = 0;
  for (Record record : std::exchange(records, {})) {
    if (used + sizeof record > buffer_size || used / sizeof record == setting("KEPT_RECORDS", -1)) break;
    for (auto* time : {&record.start, &record.end}) *time = callers_began + Ns(rate * (Ns(*time) - began));
    memcpy(buffer + used, &record, sizeof record);
    used += sizeof record;
  }
  complete_buffer(nullptr, 0, std::exchange(buffer, nullptr), buffer_size, used);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* start, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : start;
  if (next >= start + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}
}
