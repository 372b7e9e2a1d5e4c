#pragma once

#include "quant/backend.h"

namespace quarry {

// SIMD kernels, and byte products where their noise does no harm.
std::unique_ptr<Backend> MakeCpuBackend();

}  // namespace quarry
