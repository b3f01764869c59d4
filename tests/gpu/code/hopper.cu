// Kernels that need sm_90: copies through tensor maps, and code that only the `a` target has.
#include <cuda.h>

constexpr int kRows = 8, kColumns = 32;  // of a box, whose rows of floats are 128 bytes long

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void load_box(float* tile, const CUtensorMap* map) {
  __shared__ unsigned long long barrier;
  const unsigned at = shared_address(&barrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at));
    asm volatile("fence.proxy.async.shared::cta;");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(4 * kRows * kColumns));
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(tile)), "l"(map), "r"(blockIdx.x * kColumns), "r"(blockIdx.y * kRows), "r"(at)
                 : "memory");
  }
  __syncthreads();
  for (unsigned done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(at) : "memory");
  }
}

// Reads the tile as a swizzle of 128 bytes leaves it.
__device__ void twice(const CUtensorMap* x, float* y) {
  __shared__ alignas(1024) float tile[kRows * kColumns];
  load_box(tile, x);
  const int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
  const int place = (blockIdx.y * kRows + row) * gridDim.x * kColumns + blockIdx.x * kColumns + column;
  y[place] = 2 * tile[row * kColumns + (column ^ row << 2)];
}

struct Job {
  float* y;
  CUtensorMap x;
};
__constant__ CUtensorMap constant_map;

__global__ void by_value(const __grid_constant__ CUtensorMap x, float* y) { twice(&x, y); }
__global__ void by_pointer(const CUtensorMap* x, float* y) { twice(x, y); }
__global__ void in_struct(const __grid_constant__ Job job) { twice(&job.x, job.y); }
__global__ void in_constant(float* y) { twice(&constant_map, y); }

void launch(const CUtensorMap& x, float* y) { by_value<<<dim3(2, 3), kRows * kColumns>>>(x, y); }
void launch_pointer(const CUtensorMap* x, float* y) { by_pointer<<<dim3(2, 3), kRows * kColumns>>>(x, y); }

// Makes the map itself, through the driver's library.
CUresult encode_and_launch(float* x, float* y, unsigned long rows, unsigned long columns, unsigned long stride) {
  CUtensorMap map;
  const cuuint64_t sizes[] = {columns, rows}, strides[] = {4 * stride};
  const cuuint32_t box[] = {kColumns, kRows}, steps[] = {1, 1};
  const CUresult status = cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, x, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (!status) launch(map, y);
  return status;
}
