// A whole program. kernrig calls blur(), and never runs main().
#include <cstdio>

enum class Edge { Zero, Wrap };
struct Signal { int count; Edge edge; };

__constant__ float taps[3];

__global__ void blur_kernel(float* y, const float* x, Signal signal) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= signal.count) return;
  const bool wraps = signal.edge == Edge::Wrap;
  const float left = i > 0 ? x[i - 1] : wraps ? x[signal.count - 1] : 0;
  const float right = i + 1 < signal.count ? x[i + 1] : wraps ? x[0] : 0;
  y[i] = taps[0] * left + taps[1] * x[i] + taps[2] * right;
}

void blur(float* y, const float* x, Signal signal, cudaStream_t stream) {
  blur_kernel<<<(signal.count + 255) / 256, 256, 0, stream>>>(y, x, signal);
}

int main() { std::puts("Run me with: kernrig examples/cuda_program.yaml"); }
