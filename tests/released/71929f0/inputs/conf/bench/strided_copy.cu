// Gathers every stride-th element. Memory is read in 32-byte sectors, so a larger stride wastes more of each.
extern "C" __global__ void strided_copy(const float* __restrict__ x, float* __restrict__ y, long long n, int stride) {
  const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i * stride];
}
