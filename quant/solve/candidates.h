#pragma once

#include <vector>

#include "quant/grid.h"

namespace quarry {

// How much of a group's extremes a grid spans.
struct Shares {
  float low;
  float high;
};

inline constexpr int kMostCandidates = 64;

// The grids that GPTQ tries for each group, and those of a search.
std::vector<Shares> FewCandidates(const Grid& grid);
std::vector<Shares> AllCandidates(const Grid& grid);

}  // namespace quarry
