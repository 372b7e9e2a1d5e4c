#pragma once

#include <functional>

#include "quant/problem.h"

namespace quarry {

// Attention feels the error of a query only along its keys, and the reverse, so the rows of one
// head can make up for each other as a row's columns do.

// The Hessian of the attention layer's output error in each head of a mixer's input, from a few
// samples: [heads, head width, head width] on the CPU, but for a factor.
at::Tensor HeadHessians(const TuningProblem& problem, Block block);

// Rounds `weight` a few rows of each head at a time, through `round(the rows' indices, their
// values)`. Later rows take in the errors of earlier ones.
using RoundRows = std::function<QuantizedMatrix(const at::Tensor& rows, const at::Tensor& values)>;
QuantizedMatrix RoundByHeads(const at::Tensor& weight, const Grid& grid, const at::Tensor& hessians,
                             const RoundRows& round);

}  // namespace quarry
