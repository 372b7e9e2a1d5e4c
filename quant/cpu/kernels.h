#pragma once

#include <cstdint>

#include "quant/group.h"

namespace quarry {

// One row of a matrix that is being rounded.
struct RoundingRow {
  Grid grid;
  int64_t size;
  const float* weights;
  // Added to each quotient before it is rounded, in steps between levels.
  float* offsets;
  // One for each group.
  GroupRange* ranges;
};

// One row of a solved matrix. A weight is its scale, rounded to fp16, times its rounded level.
struct RefinedRow {
  Grid grid;
  int64_t size;
  // Each with the running mean square of its gradient.
  float* levels;
  float* level_squares;
  // These have one value for each group.
  float* scales;
  float* scale_squares;
  const float* lowest;
  const float* highest;
};

// Rows that are rounded side by side, one to a lane.
inline constexpr int64_t kSolvedRows = 64;

// Some columns of kSolvedRows rows, rounded one after another. Each takes in the errors of those
// before it. Arrays have one line of kSolvedRows values for each column, unless stated.
struct ColumnRun {
  Grid grid;
  int64_t columns;
  const float* weights;
  // The weights plus what they have taken in from before the run.
  const float* values;
  // feedback[k * feedback_stride + j]: the share of column j's error that column k takes in. May
  // be null.
  const float* feedback;
  int64_t feedback_stride;
  // One for each column: the cost of its squared rounding error.
  const float* importance;
  // A `grid_stride` of 0 gives all columns the one line; otherwise it is kSolvedRows.
  const float* scales;
  const float* lowest;
  const float* highest;
  int64_t grid_stride;

  float* levels;
  // Weight less rounded weight.
  float* errors;
  // One line.
  float* costs;
};

// SIMD kernels, each over one row unless stated.
struct QuantKernels {
  // Sets the ranges to the groups' whole extent.
  void (*measure)(const RoundingRow& row);
  void (*encode)(const RoundingRow& row, uint8_t* codes, float* scales, uint8_t* zeros);
  void (*dequantize)(const RoundingRow& row, float* dequantized);
  // From what `encode` gives.
  void (*decode)(const Grid& grid, const uint8_t* codes, const float* scales, const uint8_t* zeros,
                 int64_t size, float* weights);
  // Moves offsets and shares by `rate` against the sign of their gradient, given that of the
  // dequantized weights, and dequantizes anew. No gradient is stored.
  void (*sign_step)(const RoundingRow& row, const float* gradient, float rate, float* dequantized);

  // An RMSprop step on levels and scales, which also dequantizes anew.
  void (*refine_step)(const RefinedRow& row, const float* gradient, const RefinementRates& rates,
                      float* dequantized);

  void (*round_columns)(const ColumnRun& run);

  // For 8-bit products.

  // sums += |x|.
  void (*add_magnitudes)(const float* x, int64_t size, float* sums);
  // peaks = max(peaks, |x| * factor).
  void (*raise_peaks)(const float* x, float factor, int64_t size, float* peaks);
  // The largest of |x * factors|.
  float (*peak)(const float* x, const float* factors, int64_t size);
  // bytes = 128 + x * factor * factors.
  void (*to_unsigned)(const float* x, float factor, const float* factors, int64_t size,
                      uint8_t* bytes);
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
