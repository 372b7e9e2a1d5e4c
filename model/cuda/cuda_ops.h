#pragma once

#include <memory>

#include "model/cuda/kernels.h"
#include "model/ops.h"

namespace quarry {

// Fused kernels on bf16 activations. Shapes that they do not take go through PlainOps.
std::unique_ptr<Ops> MakeCudaOps(at::Device device, const cuda::Card& card);

// Whether kernels can take this matrix, and their view of it. An undefined tensor gives null rows.
bool IsPacked(const at::Tensor& matrix);
cuda::Rows RowsOf(const at::Tensor& matrix);

}  // namespace quarry
