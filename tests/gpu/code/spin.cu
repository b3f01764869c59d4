__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void spin(long long duration_ns) {
  const unsigned long long end = now_ns() + duration_ns;
  while (now_ns() < end) {}
}
