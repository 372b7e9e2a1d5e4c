#pragma once

#include <string>

#include "base/monitor.h"
#include "quant/solve/factor.h"

namespace quarry {

// Damps a layer's Hessian by how few `tokens` it has.
Factor DampedFactor(const at::Tensor& hessian, int64_t tokens, int64_t group_size = 0);

// The same, with a note if they leave it singular.
Factor FactorFor(const std::string& layer, const at::Tensor& hessian, int64_t tokens,
                 int64_t group_size, Monitor& monitor);

}  // namespace quarry
