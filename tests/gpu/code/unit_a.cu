__constant__ float gain = 3;
static __device__ float helper(float x) { return x + 1; }
__device__ float scaled(float x) { return gain * helper(x); }
