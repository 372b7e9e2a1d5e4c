#include "quant/quantized_matrix.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <format>

#include "model/tensor_io.h"

namespace quarry {
namespace {

template <typename T>
at::Tensor ToTensor(const std::vector<T>& values, int64_t rows, at::ScalarType type) {
  at::Tensor tensor = at::empty({rows, std::ssize(values) / rows}, type);
  std::memcpy(tensor.data_ptr(), values.data(), tensor.nbytes());
  return tensor;
}

template <typename T>
std::vector<T> ToVector(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  const T* values = static_cast<const T*>(dense.data_ptr());
  return {values, values + dense.numel()};
}

}  // namespace

at::Tensor QuantizedMatrix::Dequantize() const {
  at::Tensor weights = codes.to(at::kFloat);
  weights.view({scales.size(0), scales.size(1), -1})
      .sub_(zeros.to(at::kFloat).unsqueeze(2))
      .mul_(scales.unsqueeze(2));
  return weights;
}

std::map<std::string, at::Tensor> SetTensors(const QuantizedSets& sets) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [set, matrix] : sets) {
    tensors[std::format("{}.codes", set)] = matrix.codes;
    tensors[std::format("{}.scales", set)] = matrix.scales;
    tensors[std::format("{}.zeros", set)] = matrix.zeros;
  }
  return tensors;
}

QuantizedSets LoadSets(const TensorIndex& saved) {
  QuantizedSets sets;
  for (const auto& [name, codes] : saved) {
    if (!name.ends_with(".codes")) continue;
    const int set = std::stoi(name);
    sets[set] = {LoadTensor(codes), LoadTensor(saved.at(std::format("{}.scales", set))),
                 LoadTensor(saved.at(std::format("{}.zeros", set)))};
  }
  return sets;
}

QuantizedMatrix EmptyMatrix(const at::Tensor& weight, const Grid& grid) {
  const std::vector<int64_t> groups = {weight.size(0), weight.size(1) / grid.group_size};
  return {weight.new_empty(weight.sizes(), at::kByte), weight.new_empty(groups),
          weight.new_empty(groups, at::kByte)};
}

QuantizedMatrix ToMatrix(const QuantizedLayer& layer) {
  return {ToTensor(layer.codes, layer.outputs, at::kByte),
          ToTensor(layer.scales, layer.outputs, at::kHalf).to(at::kFloat),
          ToTensor(layer.zeros, layer.outputs, at::kByte)};
}

QuantizedLayers ToLayers(const QuantizedMatrix& matrix, const LayerSet& set) {
  QuantizedLayers layers;
  int64_t first = 0;
  for (const Layer& layer : set.layers) {
    const auto rows = [&](const at::Tensor& all) { return all.narrow(0, first, layer.outputs); };
    layers[layer.name] = {layer.outputs, set.inputs, ToVector<uint8_t>(rows(matrix.codes)),
                          ToVector<uint16_t>(rows(matrix.scales).to(at::kHalf)),
                          ToVector<uint8_t>(rows(matrix.zeros))};
    first += layer.outputs;
  }
  return layers;
}

}  // namespace quarry
