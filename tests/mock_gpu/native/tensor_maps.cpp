// cuTensorMapEncodeTiled, with the conditions that cuda.h gives for it.
#include <cstring>

#include "../site/tensor_map.h"
#include "mock.h"

using namespace mock;

template <class T> static std::string listed(const T* values, unsigned count) {
  std::string text;
  for (unsigned index = 0; index < count; ++index) text += (index ? ", " : "") + std::to_string(values[index]);
  return "[" + text + "]";
}

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                           const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const uint16_t kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // in the order of CUtensorMapDataType
  if (!has_context(current_device())) return CUDA_ERROR_INVALID_CONTEXT;
  if (interleave || type >= std::size(kBytes) || swizzle > CU_TENSOR_MAP_SWIZZLE_128B) return CUDA_ERROR_NOT_SUPPORTED;
  if (!rank || rank > 5 || !sizes || !strides || !box || !steps) return CUDA_ERROR_INVALID_VALUE;
  TensorMap map{TensorMap::kMark, 0, uint64_t(address)};
  map.rank = rank, map.element_bytes = kBytes[type], map.swizzle_bytes = swizzle ? 16 << swizzle : 0, map.pads_with_nan = fill;
  const unsigned row_bytes = box[0] * map.element_bytes;
  bool fits = map.address % 16 == 0 && row_bytes % 16 == 0 && (!swizzle || row_bytes <= map.swizzle_bytes);
  fits &= !fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  for (unsigned dim = 0; dim < rank; ++dim) {
    map.sizes[dim] = sizes[dim], map.strides[dim] = dim ? strides[dim - 1] : map.element_bytes, map.box[dim] = box[dim];
    fits &= sizes[dim] && sizes[dim] <= 1ull << 32 && box[dim] && box[dim] <= 256 && steps[dim] && steps[dim] <= 8;
    fits &= !dim || (strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ull << 40);
    if (steps[dim] > 1) return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (!fits) return CUDA_ERROR_INVALID_VALUE;
  journal("tensor map", "\"type\": " + std::to_string(type) + ", \"sizes\": " + listed(sizes, rank) + ", \"strides\": " +
                            listed(strides, rank - 1) + ", \"box\": " + listed(box, rank) + ", \"swizzle\": " +
                            std::to_string(swizzle) + ", \"l2_promotion\": " + std::to_string(promotion) + ", \"fill\": " +
                            std::to_string(fill) + ", \"offset\": " + std::to_string(map.address % 512));
  memset(out, 0, sizeof *out), memcpy(out, &map, sizeof map);
  return CUDA_SUCCESS;
}
