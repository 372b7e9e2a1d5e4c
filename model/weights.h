#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

#include "model/layers.h"

namespace quarry {

// Gives the tensor of a checkpoint name, in any float type.
using TensorLoader = std::function<at::Tensor(const std::string& name)>;

// The same tensors on a device.
TensorLoader LoadOnto(at::Device device, TensorLoader load);

// The layers' weights as one matrix, [set.outputs(), set.inputs], and their biases as one vector.
at::Tensor LoadMatrix(const LayerSet& set, const TensorLoader& load,
                      const at::TensorOptions& options = at::kFloat);
at::Tensor LoadBias(const LayerSet& set, const TensorLoader& load);

// The factors of an RMS norm, in fp32.
at::Tensor LoadNorm(const Architecture& architecture, const TensorLoader& load,
                    const std::string& name);

}  // namespace quarry
