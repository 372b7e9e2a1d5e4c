#pragma once

#include "quant/sensitivity/step.h"

namespace quarry {

// The head's step, a range of the vocabulary at a time. For each grid: the KL, summed over tokens.
std::vector<double> StepBackThroughHead(const BackwardStep& step, Monitor& monitor);

}  // namespace quarry
