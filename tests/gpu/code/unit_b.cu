extern __constant__ float gain;
__device__ float scaled(float x);
static __device__ float helper(float x) { return x - gain; }

__global__ void sum(const float* const* inputs, float* y) {
  y[threadIdx.x] = helper(scaled(inputs[0][threadIdx.x])) + inputs[1][threadIdx.x];
}

void launch(const float* const* inputs, float* y) { sum<<<1, 32>>>(inputs, y); }
