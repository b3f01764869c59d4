// Code that needs its constants and a function that prepares it.
#include <cuda_runtime.h>

#ifndef TILE
#define TILE 32
#endif
constexpr int kPerThread = TILE / 16;

__constant__ float taps[2];
__device__ float* offsets;
static float* workspace;
static int times_set_up;

__global__ void doubled(const float* x, float* y) {
  for (int i = 0; i < kPerThread; ++i) {
    const int at = (blockIdx.x * TILE + threadIdx.x) * kPerThread + i;
    y[at] = 2 * x[at];
  }
}

__global__ void partial_sums(const float* x, float* y, int skipped_block) {
  if (threadIdx.x || blockIdx.x == skipped_block) return;
  float sum = 0;
  for (int i = 0; i < TILE; ++i) sum += x[blockIdx.x * TILE + i];
  y[blockIdx.x] = sum;
}

__global__ void weighted(const float* x, float* y) { y[threadIdx.x] = taps[0] * x[threadIdx.x] + taps[1]; }

__global__ void shifted(const float* x, float* y) {
  extern __shared__ float staged[];
  staged[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = taps[0] * staged[threadIdx.x] + offsets[threadIdx.x];
}

__global__ void add(const float* a, const float* b, float* y, float more) {
  y[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x] + more;
}

void allocate() {
  cudaMalloc(&workspace, TILE * sizeof(float));
  cudaMemset(workspace, 0, TILE * sizeof(float));
  ++times_set_up;
}

void load(const float* table, float factor, cudaStream_t stream) {
  allocate();
  cudaMemcpyAsync(workspace, table, TILE * sizeof(float), cudaMemcpyDeviceToDevice, stream);
  cudaMemcpyToSymbol(offsets, &workspace, sizeof workspace);
  cudaMemcpyToSymbol(taps, &factor, sizeof factor);
}

void double_in_place(float* table) { add<<<1, TILE>>>(table, table, table, 0); }

cudaError_t refuse() { return cudaErrorInvalidValue; }

void add_count(const float* x, float* y, cudaStream_t stream) {
  add<<<1, TILE, 0, stream>>>(x, workspace, y, times_set_up);
}

void copy_workspace(float* y) { add<<<1, TILE>>>(workspace, workspace, y, 0); }
