#include "quant/quantized_matrix.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <format>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/device.h"
#include "model/tensor_io.h"
#include "quant/bit_stream.h"
#include "quant/cpu/kernels.h"

namespace quarry {

at::Tensor QuantizedMatrix::Dequantize() const {
  if (!codes.is_cpu()) {
    const at::Tensor values =
        at::tensor(at::ArrayRef<float>(grid.number == Number::kFp8 ? kE4M3Values : kE2M1Values));
    const at::Tensor levels =
        grid.is_float()
            ? values.to(codes.device()).index_select(0, codes.flatten().to(at::kInt)).view_as(codes)
            : codes.to(at::kFloat);
    const at::Tensor groups = InGroups(levels, grid.group_size);
    groups.sub_(zeros.unsqueeze(2)).mul_(scales.unsqueeze(2));
    return groups.flatten(1).slice(1, 0, codes.size(1)).contiguous();
  }
  at::Tensor weights = at::empty(codes.sizes());
  ParallelRows(codes.size(0), codes.size(1), [&, out = View(weights)](int64_t i) {
    GetQuantKernels().decode(grid, View<uint8_t>(codes).Row(i), View(scales).Row(i),
                             View<uint8_t>(zeros).Row(i), out.columns, out.Row(i));
  });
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

QuantizedSets LoadSets(const TensorIndex& saved, const std::map<int, Grid>& grids,
                       at::Device device) {
  QuantizedSets sets;
  for (const std::string& set : QuantizedNames(saved)) {
    const auto load = [&](const char* suffix) {
      return LoadTensor(saved.at(set + suffix)).to(device);
    };
    sets[std::stoi(set)] = {grids.at(std::stoi(set)), load(".codes"), load(".scales"),
                            load(".zeros")};
  }
  return sets;
}

at::Tensor InGroups(const at::Tensor& values, int64_t group_size) {
  const int64_t lacking = CeilDiv(values.size(-1), group_size) * group_size - values.size(-1);
  return (lacking == 0 ? values : at::constant_pad_nd(values, {0, lacking}))
      .unflatten(-1, {-1, group_size});
}

QuantizedMatrix EmptyMatrix(const at::Tensor& weight, const Grid& grid) {
  const std::vector<int64_t> groups = {weight.size(0), grid.Groups(weight.size(1))};
  return {grid, weight.new_empty(weight.sizes(), at::kByte), weight.new_empty(groups, at::kFloat),
          weight.new_empty(groups, at::kByte)};
}

at::Tensor DequantizeRows(const QuantizedLayer& layer, int64_t first, int64_t count) {
  at::Tensor weights = at::empty({std::min(count, layer.outputs - first), layer.inputs});
  ParallelRows(weights.size(0), layer.inputs, [&, out = View(weights)](int64_t i) {
    thread_local std::vector<uint8_t> codes;
    codes.resize(layer.inputs);
    UnpackBits(&layer.codes[(first + i) * layer.words()], layer.grid.bits, codes);
    const int64_t group = (first + i) * layer.groups();
    GetQuantKernels().decode(layer.grid, codes.data(), &layer.scales[group], &layer.zeros[group],
                             layer.inputs, out.Row(i));
  });
  return weights;
}

void CopyRows(const QuantizedMatrix& matrix, int64_t from, QuantizedLayer& layer, int64_t to) {
  const int64_t count = std::min(matrix.codes.size(0) - from, layer.outputs - to);
  const int64_t groups = layer.groups();
  const auto own = [&](const at::Tensor& all) { return ToHost(all.narrow(0, from, count)); };
  const QuantizedMatrix rows{matrix.grid, own(matrix.codes), own(matrix.scales), own(matrix.zeros)};
  const auto codes = View<uint8_t>(rows.codes);
  ParallelRows(count, layer.inputs, [&](int64_t i) {
    PackBits(std::span(codes.Row(i), layer.inputs), layer.grid.bits,
             &layer.codes[(to + i) * layer.words()]);
  });
  std::copy_n(View(rows.scales).data, count * groups, &layer.scales[to * groups]);
  std::copy_n(View<uint8_t>(rows.zeros).data, count * groups, &layer.zeros[to * groups]);
}

QuantizedLayers ToLayers(const QuantizedSets& matrices, const std::vector<LayerSet>& sets) {
  QuantizedLayers layers;
  for (const auto& [set, matrix] : matrices) {
    int64_t first = 0;
    for (const Layer& layer : sets[set].layers) {
      layers[layer.name] = EmptyLayer(matrix.grid, layer.outputs, sets[set].inputs);
      CopyRows(matrix, first, layers[layer.name], 0);
      first += layer.outputs;
    }
  }
  return layers;
}

}  // namespace quarry
