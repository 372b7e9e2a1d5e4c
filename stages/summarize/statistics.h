#pragma once

#include <cstdint>
#include <vector>

namespace quarry {

struct Estimate {
  double value = 0;
  // Its standard error.
  double error = 0;
};

// Values come in independent runs of length `run`, within which they may be correlated. A single
// run is cut into eight, which must then do for independent.
Estimate Mean(const std::vector<float>& values, int64_t run);

// The value that this share of them is below, between the two nearest.
Estimate Quantile(std::vector<float> values, int64_t run, double share);

}  // namespace quarry
