#pragma once

#include "quant/method.h"

namespace quarry {

// AutoRound's method: signed gradient descent on rounding offsets and clipping, against the error
// of the block's output.
QuantizedSets SignRound(const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
