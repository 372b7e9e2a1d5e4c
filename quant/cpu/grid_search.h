#pragma once

#include <cstdint>

#include "quant/grid.h"

namespace quarry {

// Rounds `groups` consecutive groups of weights to an integer grid. For each it tries 16 ranges,
// fits the scale to the resulting codes, and keeps the grid with the least squared error, where a
// weight counts by its size plus the group's. Every range holds zero and has a whole zero point, so
// the grid that is judged is the one that is stored.
void SearchGrids(const Grid& grid, const float* weights, int64_t groups, uint8_t* codes,
                 float* scales, uint8_t* zeros);

}  // namespace quarry
