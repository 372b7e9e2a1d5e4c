#include "quant/solve/candidates.h"

#include <array>
#include <cmath>
#include <numbers>

namespace quarry {
namespace {

// Float grids have few scales to choose from.
int Count(const Grid& grid, int for_integers) {
  if (!grid.is_float()) return for_integers;
  return grid.number == Number::kNvfp4 ? 12 : grid.number == Number::kMxfp4 ? 3 : 1;
}

// How much of a group's extremes candidate `index` of `count` spans. The fewer the levels, the more
// clipping can pay.
Shares Candidate(const Grid& grid, int index, int count) {
  if (grid.is_float()) {
    // The top levels of E2M1 are far apart, so leaving them unused can pay too.
    const float share = grid.number == Number::kNvfp4 ? 0.8F + 0.07F * static_cast<float>(index)
                                                      : std::array{1.0F, 2.0F, 0.5F}.at(index);
    return {share, share};
  }
  const float least = grid.bits == 2   ? 0.45F
                      : grid.bits == 3 ? 0.65F
                      : grid.bits == 4 ? 0.8F
                                       : 0.98F;
  constexpr float kMost = 1.1F;
  const float along = (static_cast<float>(index) + 0.5F) / static_cast<float>(count);
  // Multiples of the golden ratio spread the second share evenly against the first.
  const float across = std::fmod(static_cast<float>(index) * std::numbers::phi_v<float>, 1.0F);
  return {std::lerp(least, kMost, along), std::lerp(least, kMost, grid.symmetric ? along : across)};
}

std::vector<Shares> Candidates(const Grid& grid, int for_integers) {
  std::vector<Shares> all(Count(grid, for_integers));
  for (int i = 0; i < std::ssize(all); ++i)
    all[i] = Candidate(grid, i, static_cast<int>(all.size()));
  return all;
}

}  // namespace

std::vector<Shares> FewCandidates(const Grid& grid) { return Candidates(grid, 16); }

std::vector<Shares> AllCandidates(const Grid& grid) { return Candidates(grid, kMostCandidates); }

}  // namespace quarry
