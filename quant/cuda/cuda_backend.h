#pragma once

#include "quant/backend.h"

namespace quarry {

// Fused kernels on bf16 activations. Null for a card that is too old for them.
std::unique_ptr<Backend> MakeCudaBackend(at::Device device);

}  // namespace quarry
