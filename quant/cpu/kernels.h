#pragma once

#include <cstdint>

#include "quant/group.h"

namespace quarry {

// One row of a matrix that is being rounded.
struct RoundingRow {
  Grid grid;
  int64_t size;
  const float* weights;
  // Added to each quotient before it is rounded.
  float* offsets;
  // One for each group.
  GroupRange* ranges;
};

// SIMD kernels over one row.
struct QuantKernels {
  // Sets the ranges to the groups' whole extent.
  void (*measure)(const RoundingRow& row);
  void (*encode)(const RoundingRow& row, uint8_t* codes, float* scales, uint8_t* zeros);
  void (*dequantize)(const RoundingRow& row, float* dequantized);
  // Moves offsets and shares by `rate` against the sign of their gradient, given that of the
  // dequantized weights, and dequantizes anew. No gradient is stored.
  void (*sign_step)(const RoundingRow& row, const float* gradient, float rate, float* dequantized);

  // For 8-bit products.

  // sums += |x|.
  void (*add_magnitudes)(const float* x, int64_t size, float* sums);
  // peaks = max(peaks, |x| * factor).
  void (*raise_peaks)(const float* x, float factor, int64_t size, float* peaks);
  // bytes = 128 + x * factors / step, with the step that makes them span 1 to 255. Returns it.
  float (*to_unsigned)(const float* x, const float* factors, int64_t size, uint8_t* bytes);
  // bytes = x * factor * factors.
  void (*to_signed)(const float* x, float factor, const float* factors, int64_t size,
                    int8_t* bytes);
  // y = sums * factor * factors, or y += that.
  void (*from_sums)(const int32_t* sums, float factor, const float* factors, int64_t size, bool add,
                    float* y);
};

// For the widest instruction set that this CPU has.
const QuantKernels& GetQuantKernels();

}  // namespace quarry
