// Streams and events. Each step waits for those before it, and the default stream keeps order with blocking streams.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <thread>

#include "mock.h"

struct CUevent_st {
  int device;
  unsigned flags;
  std::shared_ptr<mock::Step> step;
  CUstream_st* captured_in = nullptr;
  mock::Graph* capture = nullptr;
};

namespace mock {
constexpr size_t kQueueDepth = 1024, kRemembered = 4096;
constexpr Ns kEventNs = 1000;
static auto& pending = forever<std::list<std::shared_ptr<Step>>>();
static auto& finished = forever<std::deque<std::shared_ptr<Step>>>();
static auto& jobs = forever<std::deque<std::shared_ptr<Step>>>();
static auto& awaited = forever<std::map<int, std::shared_ptr<Step>>>();  // by every stream of a device
static std::atomic<int> jobs_left;

std::vector<CUstream_st*>& all_streams() {
  static auto& streams = forever<std::vector<CUstream_st*>>();
  return streams;
}

static CUstream_st* new_stream(const char* kind) {
  LOCKED;
  return all_streams().emplace_back(new CUstream_st{current_device(), kind});
}

CUstream_st* resolve(cudaStream_t handle) {
  static CUstream_st* defaults[16];
  static thread_local CUstream_st* own[16];
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return handle;
  LOCKED;
  CUstream_st*& stream = (handle == cudaStreamPerThread ? own : defaults)[current_device()];
  return stream ? stream : stream = new_stream(handle == cudaStreamPerThread ? "per-thread" : "default");
}

static std::vector<std::shared_ptr<Step>> predecessors(const CUstream_st* stream) {
  std::vector<std::shared_ptr<Step>> steps;
  for (const CUstream_st* other : all_streams()) {
    const bool is_blocking = other->kind != "non-blocking" && stream->kind != "non-blocking";
    const bool is_ordered = is_blocking && (other->kind == "default" || stream->kind == "default");
    if (other->last && (other == stream || (is_ordered && other->device == stream->device))) steps.push_back(other->last);
  }
  if (const auto& step = awaited[stream->device]) steps.push_back(step);
  return steps;
}

static bool try_to_finish(Step& step) {
  Ns start = step.queued;
  for (const auto& before : step.after) {
    if (before->end < 0) return false;
    start = std::max(start, before->end);
  }
  const Work& work = step.work;
  Ns end = start + work.cost;
  if (work.job) {
    if (step.job_end < 0) return false;
    end = std::max(start + kEventNs, step.job_end.load());
  } else if (work.gate && now() < end) {
    if (*work.gate < work.ticket) return false;
    end = std::max(start + kEventNs, now());
  }
  step.start = start, step.end = end;
  step.after.clear();
  return true;
}

void advance() {
  LOCKED;
  pending.remove_if([](const auto& step) {
    if (!try_to_finish(*step)) return false;
    if (step->work.name.empty()) return true;
    trace(*step);
    finished.push_back(step);
    if (finished.size() > kRemembered) finished.pop_front();
    return true;
  });
}

static void wait_until(const std::function<bool()>& condition) {
  for (int tries = 0;; ++tries) {
    {
      LOCKED;
      advance();
      if (condition()) return;
    }
    if (tries > 1000) usleep(20);
  }
}

static bool is_over(const std::shared_ptr<Step>& step) { return !step || (step->end >= 0 && step->end <= now()); }

static bool is_idle(const CUstream_st* stream) {
  const auto steps = predecessors(stream);
  return std::all_of(steps.begin(), steps.end(), is_over);
}

static void run_jobs() {
  for (;;) {
    std::shared_ptr<Step> step;
    {
      LOCKED;
      if (!jobs.empty()) step = jobs.front(), jobs.pop_front();
    }
    if (step) step->work.job(), step->job_end = now(), --jobs_left;
    else usleep(200);
  }
}

void finish_jobs() {
  while (jobs_left) usleep(50);
}

static std::string described(const Step& step) {
  return "\"name\": " + quoted(step.work.name) + ", \"stream\": " + quoted(step.stream->kind) +
         ", \"gpu\": " + std::to_string(gpu_of(step.stream->device));
}

static std::shared_ptr<Step> add_step(CUstream_st* stream, const Work& work, std::shared_ptr<Step> also_after = {}) {
  LOCKED;
  const std::shared_ptr<Step> step(new Step{work, stream, predecessors(stream), now()});
  if (also_after) step->after.push_back(also_after);
  if (work.job) {
    static bool started = (std::thread(run_jobs).detach(), true);
    jobs.push_back(step), ++jobs_left;
  }
  pending.push_back(step);
  if (!work.name.empty()) journal("work", described(*step));
  return stream->last = step;
}

cudaError_t enqueue(cudaStream_t handle, const Work& work) {
  CUstream_st* stream = resolve(handle);
  TRY(check_use(stream));
  if (stream->capture) {
    stream->capture->work.push_back(work);
    stream->unjoined = true;
    return fail(stream->capture->broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
  }
  wait_until([] { return pending.size() < kQueueDepth; });
  add_step(stream, work);
  return cudaSuccess;
}

bool is_held(cudaStream_t handle) {
  LOCKED;
  advance();
  const CUstream_st* stream = resolve(handle);
  const bool gate_is_closed = std::any_of(pending.begin(), pending.end(), [](auto& step) { return step->work.gate; });
  const auto steps = predecessors(stream);
  return stream->capture || (gate_is_closed && std::any_of(steps.begin(), steps.end(), [](auto& s) { return s->end < 0; }));
}

static cudaError_t refuse_in_capture(CUstream_st* stream) {
  if (!stream->capture) return cudaSuccess;
  stream->capture->broken = true;
  return cudaErrorStreamCaptureUnsupported;
}

static cudaError_t check_event(const CUevent_st* event) {
  TRY(use_context());
  TRY(check_unsafe_call());
  return event->capture ? cudaErrorCapturedEvent : cudaSuccess;
}
}  // namespace mock
using namespace mock;

extern "C" {
int mock_is_held(cudaStream_t stream) { return is_held(stream); }
void mock_finish_jobs() { finish_jobs(); }
int mock_account(cudaStream_t stream, const char* name, double bytes) { return enqueue(stream, {name, 1 + Ns(bytes / kBytesPerNs)}); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  TRY(use_context());
  return *stream = new_stream(flags & cudaStreamNonBlocking ? "non-blocking" : "blocking"), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  TRY(use_context());
  TRY(refuse_in_capture(resolve(handle)));
  LOCKED;
  advance();
  return is_idle(resolve(handle)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  TRY(use_context());
  TRY(check_use(resolve(handle)));
  TRY(refuse_in_capture(resolve(handle)));
  wait_until([&] { return is_idle(resolve(handle)); });
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  TRY(use_context());
  std::vector<std::shared_ptr<Step>> steps;
  {
    LOCKED;
    for (CUstream_st* stream : all_streams()) {
      if (stream->device != current_device()) continue;
      TRY(refuse_in_capture(stream));
      if (!is_over(stream->last)) steps.push_back(stream->last);
    }
  }
  wait_until([&] { return std::all_of(steps.begin(), steps.end(), is_over); });
  journal("synchronize");
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  TRY(use_context());
  return *event = new CUevent_st{current_device(), flags}, cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  LOCKED;
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  TRY(use_context());
  CUstream_st* stream = resolve(handle);
  TRY(event->device == stream->device ? check_use(stream) : cudaErrorInvalidResourceHandle);
  LOCKED;
  event->capture = stream->capture;
  if (stream->capture) event->captured_in = stream;
  else event->step = add_step(stream, {"", kEventNs});
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  TRY(check_event(event));
  LOCKED;
  advance();
  return is_over(event->step) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(check_event(event));
  wait_until([&] { return is_over(event->step); });
  return cudaSuccess;
}

// The journal gets what ran between the two events, which is what a time of them would be the time of.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
  TRY(use_context());
  if (!first->step || !second->step || (first->flags | second->flags) & cudaEventDisableTiming) return fail(cudaErrorInvalidResourceHandle);
  LOCKED;
  advance();
  if (!is_over(first->step) || !is_over(second->step)) return fail(cudaErrorNotReady);
  std::string between;
  for (const auto& step : finished) {
    if (step->start >= first->step->end && step->end <= second->step->end) between += (between.empty() ? "{" : ", {") + described(*step) + "}";
  }
  journal("timed", "\"work\": [" + between + "]");
  return *ms = (second->step->end - first->step->end) / 1e6, cudaSuccess;
}

CUresult cuCtxWaitEvent(CUcontext context, CUevent event) {
  if (setting("NO_CONTEXT_WAIT", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  LOCKED;
  const int device = size_t(context) - 1;
  for (CUstream_st* stream : all_streams()) {
    if (stream->device != device) continue;
    if (const cudaError_t refused = refuse_in_capture(stream)) return CUresult(refused);
  }
  return awaited[device] = event->step, CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  if (setting("NO_CONTEXT_WAIT", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  LOCKED;
  const std::shared_ptr<Step> step(new Step{{"", kEventNs}, nullptr, {}, now()});
  for (CUstream_st* stream : all_streams()) {
    if (stream->device != int(size_t(context) - 1)) continue;
    if (const cudaError_t refused = refuse_in_capture(stream)) return CUresult(refused);
    if (stream->last) step->after.push_back(stream->last);
  }
  pending.push_back(step);
  return event->step = step, CUDA_SUCCESS;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  TRY(use_context());
  CUstream_st* stream = resolve(handle);
  TRY(check_use(stream));
  if (event->capture) {  // which forks the capture to this stream, or joins the other one back
    stream->capture = event->capture;
    if (event->captured_in != stream) event->captured_in->unjoined = false;
  } else if (stream->capture && event->step) {
    stream->capture->broken = true;
    return fail(cudaErrorStreamCaptureIsolation);
  } else if (event->step) {
    add_step(stream, {}, event->step);
  }
  return cudaSuccess;
}
}
