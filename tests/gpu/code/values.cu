// Kernels for each way of passing a value. NVRTC can compile this file.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> __device__ void put(unsigned char*& out, T value) {
  memcpy(out, &value, sizeof value);
  out += sizeof value;
}

__global__ void numbers(unsigned char* out, float a, double b, int c, unsigned long long d, short e, bool f, __half g,
                        __nv_bfloat16 h, const int* none, char i) {
  put(out, a), put(out, b), put(out, c), put(out, d), put(out, e), put(out, f);
  put(out, g), put(out, h), put(out, none), put(out, i);
}

enum class Mode : short { Slow, Fast = -3 };
struct Extent { char tag; int rows; };
struct Job : Extent { const float* from; double scale; float2 shift; int steps[2]; Mode mode; };

__global__ void structs(float* out, Job job, Mode mode, int3 corner, dim3 tile) {
  const int i = threadIdx.x;
  if (i >= job.rows) return;
  out[i] = job.from[i] * job.scale + job.shift.y + job.steps[1] + int(job.mode) + 10 * int(mode) + job.tag;
  out[i] += 100 * corner.z + 1000 * tile.x * tile.z;
}

__constant__ float taps[8];
namespace filter { __device__ float gain; }
__device__ int launches;

__global__ void globals(float* x) { x[threadIdx.x] = x[threadIdx.x] * taps[threadIdx.x % 8] * filter::gain; }
__global__ void counts(int* out) { *out = ++launches; }
__global__ void copy(const float* from, float* to) { to[threadIdx.x] = from[threadIdx.x]; }
