#pragma once

#include <format>
#include <string>

#include "model/layers.h"

namespace quarry {

// The metric of a sensitivity job for a set on one of the job's grids. All routed experts of a
// block share theirs. It is absent if no token reached the set.
inline std::string SensitivityMetric(const LayerSet& set, size_t grid) {
  return std::format("kl/{}/{}", set.routed ? "experts" : set.layers.front().name, grid);
}

}  // namespace quarry
