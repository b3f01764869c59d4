// PTX's types, and the instructions that are more than a C++ operator.
#pragma once
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t; using u128 = unsigned __int128;
using s8 = int8_t; using s16 = int16_t; using s32 = int32_t; using s64 = int64_t; using i128 = __int128;
using b8 = u8; using b16 = u16; using b32 = u32; using b64 = u64;
using f16 = _Float16; using f32 = float; using f64 = double; using pred = bool;
struct bf16 { u16 bits; };
using f16x2 = u32; using bf16x2 = u32;
static u64 unused;

template <class T> auto get(u64 bits) {
  if constexpr (std::is_same_v<T, bf16>) return std::bit_cast<float>(u32(bits << 16));
  else if constexpr (std::is_same_v<T, f16>) return float(std::bit_cast<f16>(u16(bits)));
  else if constexpr (std::is_same_v<T, f32>) return std::bit_cast<float>(u32(bits));
  else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<double>(bits);
  else return T(bits);
}

template <class T, class V> u64 put(V value) {
  if constexpr (std::is_same_v<T, bf16>) {
    const u32 wide = std::bit_cast<u32>(float(value));
    return value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  } else if constexpr (std::is_same_v<T, f16>) return std::bit_cast<u16>(f16(value));
  else if constexpr (std::is_same_v<T, f32>) return std::bit_cast<u32>(float(value));
  else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<u64>(double(value));
  else if constexpr (std::is_floating_point_v<V>) {
    using Limits = std::numeric_limits<T>;
    return value != value ? 0 : T(std::clamp<long double>(value, Limits::min(), Limits::max()));
  } else return T(value);
}

// A GPU faults on an address that is not a multiple of the size.
template <class T> char* aligned(u64 at, int index) { return at % sizeof(T) ? nullptr : reinterpret_cast<char*>(at) + index * sizeof(T); }

static u64 vector_at(u64 at, u64 bytes) { return at % bytes ? 0 : at; }

template <class T> u64 load(u64 at, int index) {
  u64 bits = 0;
  memcpy(&bits, aligned<T>(at, index), sizeof(T));
  if constexpr (std::is_integral_v<T>) return T(bits);
  return bits;
}
template <class T> void store(u64 at, int index, u64 bits) { memcpy(aligned<T>(at, index), &bits, sizeof(T)); }

template <class T> T divide(T a, T b) { return std::is_integral_v<T> && b == 0 ? T(-1) : a / b; }
template <class T> T saturated(T a) { return a > 0 ? std::min<T>(a, 1) : 0; }

template <class T> T fma_rounded(T a, T b, T c, char mode) {
  std::fesetround(mode == 'm' ? FE_DOWNWARD : mode == 'p' ? FE_UPWARD : FE_TOWARDZERO);
  volatile T first = a;
  volatile T result = std::fma(T(first), b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

template <class T> T reversed(T a) {
  T result = 0;
  for (unsigned bit = 0; bit < 8 * sizeof(T); ++bit) result = result << 1 | (a >> bit & 1);
  return result;
}

template <class T> u64 shift_left(u64 a, u32 by) { return by < 64 ? a << by : 0; }
template <class T> u64 shift_right(u64 a, u32 by) { return i128(T(a)) >> std::min(by, 64u); }
template <class T> u64 funnel_l(u32 low, u32 high, u32 by) { return (u64(high) << 32 | low) << by % 32 >> 32; }
template <class T> u64 funnel_r(u32 low, u32 high, u32 by) { return (u64(high) << 32 | low) >> by % 32; }

template <class T> u64 extract_bits(u64 a, u8 start, u8 length) {
  if (!length) return 0;
  const u64 top = shift_right<T>(a, start) << (64 - length);
  return std::is_signed_v<T> ? u64(s64(top) >> (64 - length)) : top >> (64 - length);
}

template <class T> u64 insert_bits(u64 field, u64 into, u8 start, u8 length) {
  const u64 mask = u64(((u128(1) << length) - 1) << start);
  return (into & ~mask) | (field << start & mask);
}

template <class T> u64 permute_bytes(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (int place = 0; place < 4; ++place, choice >>= 4) {
    const s8 byte = (u64(high) << 32 | low) >> 8 * (choice & 7);
    result |= u32(u8(choice & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

template <class T> u64 dot_of_bytes(u32 a, u32 b, u32 sum) {
  using Byte = std::conditional_t<std::is_signed_v<T>, s8, u8>;
  for (int shift = 0; shift < 32; shift += 8) sum += Byte(a >> shift) * Byte(b >> shift);
  return sum;
}
