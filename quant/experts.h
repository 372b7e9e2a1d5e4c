#pragma once

#include <string_view>

#include "quant/problem.h"

namespace quarry {

// For each expert with a grid, the numbers of its tokens among those of all samples.
using ExpertTokens = std::map<int64_t, std::vector<int64_t>>;
ExpertTokens RouteTokens(const TuningProblem& problem);

// Quantizes those of a block's experts that have grids, each as a Block of its own, which is to
// keep its output on the tokens that the router sends it. Different experts' errors are unrelated,
// so their squares add up to the block's, and jobs can take any group of experts.
//
// An expert with few tokens gets `refit` without steps, whose damping comes to plain rounding as
// the tokens run out. Such experts are noted.
QuantizedLayers TuneExperts(std::string_view method, TuningProblem problem, Monitor& monitor);

}  // namespace quarry
