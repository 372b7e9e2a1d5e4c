#pragma once

#include "quant/grid.h"
#include "quant/quantized_matrix.h"
#include "quant/solve/factor.h"

namespace quarry {

// Both round a matrix column by column, each column making up for the errors before it.

// GPTQ with static groups: every group's grid is chosen first, as the one whose plain rounding has
// the least error weighted by importance. The factor's columns may be in any order.
QuantizedMatrix RoundOnFixedGrids(const at::Tensor& weight, const Grid& grid, const Factor& factor);

// Rounds each group on many grids, feedback included, and keeps the one that adds least to
// the layer's output error. The factor must keep SearchedGroup(grid) columns together. The groups
// that are all zero in `source` stay so.
QuantizedMatrix RoundOnSearchedGrids(const at::Tensor& weight, const at::Tensor& source,
                                     const Grid& grid, const Factor& factor);

// Zero for FP8, whose levels are spaced alike on any scale: it gets RoundOnFixedGrids.
int64_t SearchedGroup(const Grid& grid);

}  // namespace quarry
