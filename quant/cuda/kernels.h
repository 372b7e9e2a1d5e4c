#pragma once

#include "model/cuda/kernels.h"
#include "quant/group.h"
#include "quant/solve/candidates.h"

// As those of model/cuda/kernels.h. Arrays are contiguous, and as the CPU's kernels have them, but
// gradients and dequantized weights are bf16.
namespace quarry::cuda {

// Its width and group size are multiples of kPack.
struct GroupedMatrix {
  Grid grid;
  int64_t rows;
  int64_t width;
};

struct RoundingMatrix {
  GroupedMatrix shape;
  // One of the two is null.
  const float* weights;
  const uint16_t* narrow_weights;
  float* offsets;
  GroupRange* ranges;
};
void Encode(const RoundingMatrix& matrix, uint8_t* codes, float* scales, uint8_t* zeros);
// Without a gradient it only dequantizes.
void SignStep(const RoundingMatrix& matrix, const uint16_t* gradient, float rate,
              uint16_t* dequantized);

struct RefinedMatrix {
  GroupedMatrix shape;
  // Its rows are filled up to whole groups.
  float* levels;
  float* level_squares;
  float* scales;
  float* scale_squares;
  const float* lowest;
  const float* highest;
};
void RefineStep(const RefinedMatrix& matrix, const uint16_t* gradient, const RefinementRates& rates,
                uint16_t* dequantized);

// See Backend::TakeError. `squares` gets each row's share.
void TakeError(const Rows& output, const Rows& target, bool relative, float least_squares,
               float* squares);

// For FP8 products.

// The largest size in each row.
void FindPeaks(const Rows& x, float* peaks);
// step = room * the largest peak / the largest E4M3.
void ChooseStep(const float* peaks, int64_t count, float room, float* step);
// x / step in E4M3, and its transpose; either may be null. Rows with a negative peak become zeros.
// The rows are a multiple of kPack.
void ToFp8(const Rows& x, const float* peaks, const float* step, uint8_t* bytes,
           uint8_t* transposed);
// y[rows[i]] = x[i].
void PlaceRows(const Rows& x, const int64_t* rows, const Rows& y);

// For the solver.

inline constexpr int kLongestRun = 128;

struct Candidates {
  int count;
  Shares shares[kMostCandidates];
};

// A matrix that is being rounded, whose columns stand in a factor's order unless stated.
struct Solving {
  Grid grid;
  int64_t rows;
  int64_t width;
  const float* weights;
  // The weights plus what they have taken in from the columns before the run in hand.
  const float* values;
  const int64_t* order;
  const float* feedback;
  const float* importance;
  // [rows, groups]: whether the group must stay zero, and the grid that it gets.
  const bool* stays_zero;
  GroupGrid* grids;
  // Weight less rounded weight, for the run in hand: [rows, its columns].
  float* errors;
  // In the columns' own order.
  uint8_t* codes;
};

// Sets all grids, by plain rounding. For this, `values` and `importance` are in the columns' own
// order.
void ChooseGrids(const Solving& matrix, const Candidates& candidates);
// Rounds a run of columns. With candidates it is one group, whose grid is the best of them.
void RoundRun(const Solving& matrix, int64_t first, int count, const Candidates& candidates);
// From [count] grids.
void EncodeGrids(const Grid& grid, const GroupGrid* grids, int64_t count, float* scales,
                 uint8_t* zeros);

}  // namespace quarry::cuda
