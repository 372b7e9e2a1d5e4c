#pragma once

#include <cstdint>

namespace quarry {

// A product of small bytes for CPUs without VNNI. It sums 128 products at a time in 16 bits, which
// takes two instructions where oneDNN's takes three.
//
// Such a sum wraps if its products average over 255. For operands that are scaled so that their
// largest value is kRoughLimit, that takes two runs that are both large and alike throughout. So it
// suits gradients, where a rare wrong entry costs one wrong step of one weight.
inline constexpr int kRoughLimit = 31;

// The result's rows and columns are padded to multiples of these.
inline constexpr int64_t kRoughRows = 48;
inline constexpr int64_t kRoughColumns = 64;

// sums = (left - 128) * right, with both row-major.
struct RoughProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const uint8_t* left;
  int64_t left_stride;
  // `left` is stored as [depth, rows].
  bool transposed;
  const int8_t* right;
  int64_t right_stride;
  int32_t* sums;
  int64_t sums_stride;
};
void MultiplyRoughly(const RoughProduct& product);

}  // namespace quarry
