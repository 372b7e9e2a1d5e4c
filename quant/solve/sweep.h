#pragma once

#include "quant/problem.h"

namespace quarry {

// Closed-form methods. Both take a block's layer sets in order, each on the inputs that it really
// gets from the quantized layers before it.

// Each layer keeps its own output on those inputs.
QuantizedSets Gptq(const TuningProblem& problem, Monitor& monitor);

// Each layer is first fitted by least squares to give the source model's output from those inputs,
// which undoes error that has built up, and is then rounded with a search over grids.
QuantizedSets Refit(const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
