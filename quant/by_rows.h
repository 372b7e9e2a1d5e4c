#pragma once

#include "quant/problem.h"

namespace quarry {

// Work that takes a few rows of a layer at a time, and so never holds a whole matrix in floats.

// Fits the divisor of each grid that has one to the largest weight of its set.
void ChooseDivisors(TuningProblem& problem);

QuantizedLayers RoundToNearest(const TuningProblem& problem, Monitor& monitor);

// The same, on the grids that SearchGrids finds.
QuantizedLayers RoundOnBestGrids(const TuningProblem& problem, Monitor& monitor);

// Rounds the head with GPTQ's error feedback and a search over grids, for what leaves the last
// block. No later layer could make use of more.
QuantizedLayers SolveHead(const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
