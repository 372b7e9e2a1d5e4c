#pragma once

#include <map>
#include <vector>

#include "quant/problem.h"

namespace quarry {

// One unit's step of a backward pass through the source model. The loss is the cross-entropy with
// labels that the model draws itself, summed over tokens.
struct BackwardStep {
  // Of its activations, only `hidden` is read. The head draws from its seed.
  TuningProblem problem;
  // By what leaves the unit. The head has none.
  TensorParts gradient;
  // If set, it is handed the gradient by what enters the unit, some samples at a time.
  std::function<void(int64_t first_sample, const at::Tensor& rows)> pass_back;

  // Those to measure each set on; see FitGrids. There may be none.
  std::vector<Grid> grids;
  // The sets will be rounded with error feedback.
  bool feedback = false;
};

// By index of LayerSet, for each grid: the KL for each token that rounding the set is expected to
// add. It leaves out the sets that a grid does not fit.
using Sensitivities = std::map<int, std::vector<double>>;

Sensitivities StepBack(const BackwardStep& step, Monitor& monitor);

}  // namespace quarry
