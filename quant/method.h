#pragma once

#include <string_view>

#include "quant/problem.h"

namespace quarry {

// Quantizes any unit. A method gives the same result whether or not it went on from a saved state.
QuantizedLayers Quantize(std::string_view method, TuningProblem problem, Monitor& monitor);

// The same for a unit that is a Block, by a method that needs data, with grids whose divisors are
// set.
QuantizedSets TuneBlock(std::string_view method, const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
