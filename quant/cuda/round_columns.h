#pragma once

#include <span>

#include "quant/quantized_matrix.h"
#include "quant/solve/candidates.h"
#include "quant/solve/factor.h"

namespace quarry {

// As the functions of quant/solve/round_matrix.h, on a CUDA device. A `searched` grid's groups have
// at most cuda::kLongestRun columns.
QuantizedMatrix RoundColumns(const at::Tensor& weight, const at::Tensor& source, const Grid& grid,
                             const Factor& factor, std::span<const Shares> candidates,
                             bool searched);

}  // namespace quarry
