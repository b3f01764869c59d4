// What the mock keeps in the 128 opaque bytes of a CUtensorMap. Dimensions count from the innermost.
#pragma once
#include <cstdint>

struct TensorMap {
  static constexpr uint64_t kMark = 0x70616d726f736e65;
  uint64_t mark, flags;  // Triton and CUTLASS clear a bit in the second word, so it holds nothing
  uint64_t address, sizes[5], strides[5];  // the strides are in bytes
  uint16_t box[5], rank, element_bytes, swizzle_bytes, pads_with_nan;
};
static_assert(sizeof(TensorMap) <= 128);
