#pragma once

#include "quant/problem.h"

namespace quarry {

// Gradient descent on the error of a block's output, on random batches of samples.

// AutoRound: signed steps on rounding offsets and clipping, from plain rounding.
QuantizedSets SignRound(const TuningProblem& problem, Monitor& monitor);

// Goes on from another method's result. Sets on float grids stay as they are.
QuantizedSets Refine(const TuningProblem& problem, const QuantizedSets& start, Monitor& monitor);

// The states that these save have a tensor of this name, and LoadSets finds `start` in them.
inline constexpr const char* kStepTensor = "step";

}  // namespace quarry
