// Stream capture, with the rules that break one. A replay accounts for its work and computes nothing.
#include <utility>

#include "mock.h"

namespace mock {
static thread_local Graph* own_capture;
static thread_local cudaStreamCaptureMode own_mode = cudaStreamCaptureModeGlobal;

cudaError_t check_use(CUstream_st* stream) {
  LOCKED;
  if (stream->kind != "default") return cudaSuccess;
  for (CUstream_st* other : all_streams()) {
    if (other->capture && other->device == stream->device && other->kind != "non-blocking") {
      other->capture->broken = true;
      return cudaErrorStreamCaptureImplicit;
    }
  }
  return cudaSuccess;
}

cudaError_t check_unsafe_call() {
  if (!own_capture || own_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  own_capture->broken = true;
  return cudaErrorStreamCaptureUnsupported;
}
}  // namespace mock
using namespace mock;

extern "C" {
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, own_mode), cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  static unsigned long long captures;
  TRY(use_context());
  if (resolve(handle)->kind == "default") return fail(cudaErrorStreamCaptureUnsupported);
  own_capture = resolve(handle)->capture = new Graph{++captures};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* out) {
  TRY(use_context());
  LOCKED;
  CUstream_st* origin = resolve(handle);
  Graph* graph = origin->capture;
  own_capture = nullptr, *out = nullptr;
  if (!graph) return fail(cudaErrorIllegalState);
  bool unjoined = false;
  for (CUstream_st* stream : all_streams()) {
    if (stream->capture != graph) continue;
    unjoined |= std::exchange(stream->unjoined, false) && stream != origin;
    stream->capture = nullptr;
  }
  TRY(graph->broken ? cudaErrorStreamCaptureInvalidated : unjoined ? cudaErrorStreamCaptureUnjoined : cudaSuccess);
  return *out = reinterpret_cast<cudaGraph_t>(graph), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  TRY(use_context());
  const Graph* graph = resolve(handle)->capture;
  *status = !graph ? cudaStreamCaptureStatusNone : graph->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* out, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* edges) {
  Graph* graph = resolve(handle)->capture;
  if (graph && id) *id = graph->id;
  if (graph && out) *out = reinterpret_cast<cudaGraph_t>(graph);
  if (edges) *edges = 0;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = reinterpret_cast<Graph*>(graph)->work.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return *out = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  TRY(use_context());
  journal("replay");
  for (const Work& work : reinterpret_cast<Graph*>(graph)->work) TRY(enqueue(stream, work));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
}
