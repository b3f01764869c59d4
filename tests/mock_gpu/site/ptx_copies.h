// Barriers in shared memory, and copies through a tensor map. A copy is done as soon as it is issued.
#pragma once
#include "tensor_map.h"

struct MemoryBarrier {
  u64 expected : 16, pending : 16, phase : 1;
  s64 bytes : 31;

  void settle() {
    if (!pending && !bytes) phase ^= 1, pending = expected;
  }
  u64 arrive(u32 count, s32 more_bytes) {
    const u64 entered = phase;
    return bytes += more_bytes, pending -= count, settle(), entered;
  }
  bool has_left(u64 entered) { return let_others_run(), phase != (entered & 1); }
};

static MemoryBarrier& barrier_at(u64 address) { return *reinterpret_cast<MemoryBarrier*>(u64(u32(address))); }

// Gives the bytes of the box. What lies outside the tensor is read as padding, and is not written.
static s32 copy_box(u64 address, std::vector<s32> corner, u64 shared, bool loads) {
  const TensorMap& map = *reinterpret_cast<TensorMap*>(address);
  if (map.mark != TensorMap::kMark || map.rank != corner.size() || shared % 128) __builtin_trap();
  u64 count = 1;
  for (int dim = 0; dim < map.rank; ++dim) count *= map.box[dim];
  for (u64 index = 0; index < count; ++index) {
    u64 global = map.address, rest = index, local = u32(shared) + index * map.element_bytes;
    bool is_inside = true;
    for (int dim = 0; dim < map.rank; rest /= map.box[dim++]) {
      const u64 at = corner[dim] + s64(rest % map.box[dim]);
      is_inside &= at < map.sizes[dim], global += at * map.strides[dim];
    }
    // A swizzle exchanges pieces of 16 bytes, by the number of their line of 128.
    if (map.swizzle_bytes) local ^= (local >> 7) % (map.swizzle_bytes / 16) << 4;
    if (is_inside) memcpy((void*)(loads ? local : global), (void*)(loads ? global : local), map.element_bytes);
    else if (loads) memset((void*)local, map.pads_with_nan ? 0xff : 0, map.element_bytes);
  }
  return count * map.element_bytes;
}
