// The real cuBLAS cannot run over a mock driver, so these few calls stand in front of it.
#include <cublas_v2.h>

#include "mock.h"

using namespace mock;

struct cublasContext {
  cudaStream_t stream = nullptr;
};

extern "C" {
cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSaxpy(cublasHandle_t handle, int count, const float* alpha, const float* x, int x_step, float* y, int y_step) {
  if (!is_held(handle->stream)) {
    for (int index = 0; index < count; ++index) y[index * y_step] += *alpha * x[index * x_step];
  }
  return enqueue(handle->stream, {"cublasSaxpy", 2000}) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
}
