#pragma once

#include <ATen/core/Tensor.h>

#include "model/layers.h"
#include "quant/quantized_layer.h"

namespace quarry {

// Rows of a QuantizedLayer, or a whole LayerSet, as tensors.
struct QuantizedMatrix {
  Grid grid;
  // uint8 [outputs, inputs].
  at::Tensor codes;
  // [outputs, groups]: fp32 that the grid's type of scale holds exactly, and uint8.
  at::Tensor scales;
  at::Tensor zeros;

  // In fp32, which is exact.
  at::Tensor Dequantize() const;

  QuantizedMatrix To(at::Device device) const {
    return {grid, codes.to(device), scales.to(device), zeros.to(device)};
  }
};

// By index of LayerSet.
using QuantizedSets = std::map<int, QuantizedMatrix>;

// As a saved state holds them, among its other tensors.
std::map<std::string, at::Tensor> SetTensors(const QuantizedSets& sets);
QuantizedSets LoadSets(const TensorIndex& saved, const std::map<int, Grid>& grids,
                       at::Device device);

// With the last dimension cut into groups. Zeros fill a short one.
at::Tensor InGroups(const at::Tensor& values, int64_t group_size);

// Of the right shapes for `weight`, with nothing in it yet.
QuantizedMatrix EmptyMatrix(const at::Tensor& weight, const Grid& grid);

// Some of a layer's rows in fp32. The range may reach past the end, and is then cut short.
at::Tensor DequantizeRows(const QuantizedLayer& layer, int64_t first, int64_t count);

// Puts all of the matrix's rows from `from` on that fit into a layer's from `to` on.
void CopyRows(const QuantizedMatrix& matrix, int64_t from, QuantizedLayer& layer, int64_t to);

// Cuts the matrices of some of these sets into their layers.
QuantizedLayers ToLayers(const QuantizedSets& matrices, const std::vector<LayerSet>& sets);

}  // namespace quarry
