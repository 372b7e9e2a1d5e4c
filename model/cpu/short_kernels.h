#pragma once

#include <cstdint>

namespace quarry {

// The inner loops of MultiplyInShorts. oneDNN has no product of 16-bit integers.

// Rows of the left operand are taken this many at a time.
inline constexpr int64_t kShortRows = 6;

// Writes x / step, rounded, and returns the step. That gives the row a fixed length, at which no
// product of two rows can overflow. With `factors`, it takes x times those, and the greatest such
// length.
float ToShorts(const float* x, const float* factors, int64_t size, int16_t* shorts);

// y = x * weightsᵀ, or y += that.
struct ShortProduct {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  // Rows of `depth` values, or one more to make it even, up to a multiple of kShortRows.
  const int16_t* x;
  const float* steps;
  const float* weights;
  int64_t weight_stride;
  float* y;
  int64_t y_stride;
  bool add;
  // Null, or for ToShorts of the weights.
  const float* factors;
};
void MultiplyShorts(const ShortProduct& product);

}  // namespace quarry
