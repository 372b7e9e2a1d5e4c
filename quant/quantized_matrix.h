#pragma once

#include <ATen/core/Tensor.h>

#include "model/architecture.h"
#include "model/safetensors.h"
#include "quant/grid.h"
#include "quant/quantized_layer.h"

namespace quarry {

// A QuantizedLayer, or a whole LayerSet, as tensors.
struct QuantizedMatrix {
  // uint8 [outputs, inputs].
  at::Tensor codes;
  // [outputs, groups]: fp32 that fp16 holds exactly, and uint8.
  at::Tensor scales;
  at::Tensor zeros;

  // In fp32, which is exact.
  at::Tensor Dequantize() const;
};

// By index of LayerSet.
using QuantizedSets = std::map<int, QuantizedMatrix>;

// As a saved state holds them, among its other tensors.
std::map<std::string, at::Tensor> SetTensors(const QuantizedSets& sets);
QuantizedSets LoadSets(const TensorIndex& saved);

// Of the right shapes for `weight`, with nothing in it yet.
QuantizedMatrix EmptyMatrix(const at::Tensor& weight, const Grid& grid);

QuantizedMatrix ToMatrix(const QuantizedLayer& layer);

// Cuts a set's matrix into its layers.
QuantizedLayers ToLayers(const QuantizedMatrix& matrix, const LayerSet& set);

}  // namespace quarry
