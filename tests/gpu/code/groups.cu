// Kernels whose blocks work together.
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

__global__ void reverse(const float* x, float* between, float* out) {
  cg::grid_group grid = cg::this_grid();
  between[grid.thread_rank()] = x[grid.thread_rank()];
  grid.sync();
  out[grid.thread_rank()] = between[grid.size() - 1 - grid.thread_rank()];
}

#if __CUDA_ARCH__ >= 900
__global__ void ranks(int* out) { out[blockIdx.x] = cg::this_cluster().block_rank(); }
#endif
