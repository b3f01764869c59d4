// A whole program, as people write them: host headers, launchers, a macro that exits, and main().
#include <cublas_v2.h>

#include <cstdio>
#include <cstdlib>
#include <cub/device/device_reduce.cuh>
#include <stdexcept>

#define CHECK(call)                                            \
  if (cudaError_t error = (call)) {                            \
    std::printf("CUDA error %s\n", cudaGetErrorString(error)); \
    std::exit(3);                                              \
  }

struct Shape { int count; float factor; };
__constant__ float offset;

extern "C" __global__ void scale(float* out, const float* x, int n, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = factor * x[i];
}

extern "C" __global__ void shift(float* out) { out[threadIdx.x] += offset; }

void twice(float* out, const float* x, const Shape& shape) {
  scale<<<1, 64>>>(out, x, shape.count, shape.factor);
  shift<<<1, 64>>>(out);
  CHECK(cudaGetLastError());
}

cudaError_t on_stream(float* out, const float* x, int block, cudaStream_t stream) {
  scale<<<1, block, 0, stream>>>(out, x, 64, 2);
  return cudaSuccess;
}

void half_on_stream(float* out, const float* x, cudaStream_t stream) {
  scale<<<1, 32, 0, stream>>>(out, x, 32, 2);
  scale<<<1, 32>>>(out + 32, x + 32, 32, 2);
}

void fills_its_own(float* out) {
  const float value = 5;
  cudaMemcpyToSymbolAsync(offset, &value, sizeof value, 0, cudaMemcpyHostToDevice, 0);
  shift<<<1, 64>>>(out);
}

// The workspace is sized by the first call, so it would be too small for a later, larger case.
cudaError_t total(float* out, const float* x, int n, cudaStream_t stream) {
  static void* workspace;
  static size_t bytes;
  static const int first_n = n;
  if (n != first_n) return cudaErrorInvalidValue;
  if (!workspace) {
    cub::DeviceReduce::Sum(nullptr, bytes, x, out, n, stream);
    CHECK(cudaMalloc(&workspace, bytes));
  }
  return cub::DeviceReduce::Sum(workspace, bytes, x, out, n, stream);
}

cublasStatus_t axpy(cublasHandle_t handle, float* y, const float* x, float alpha) {
  return cublasSaxpy(handle, 64, &alpha, x, 1, y, 1);
}

enum Fault { Ignored, Swallowed, Exits, Throws, Returns };

cudaError_t fails(float* out, Fault fault) {
  if (fault == Throws) throw std::runtime_error("no such shape");
  if (fault == Returns) return cudaErrorInvalidValue;
  scale<<<1, 2048>>>(out, out, 64, 2);
  if (fault == Swallowed) cudaGetLastError();
  if (fault == Exits) CHECK(cudaGetLastError());
  return cudaSuccess;
}

int main() {
  std::printf("main() has run\n");
  std::abort();
}
