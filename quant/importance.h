#pragma once

#include <map>
#include <string>

#include "quant/problem.h"

namespace quarry {

// For each layer that has a grid, by name: the mean square of each of its inputs. An expert that
// takes no token is left out.
std::map<std::string, at::Tensor> MeasureImportance(const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
