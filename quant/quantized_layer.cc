#include "quant/quantized_layer.h"

#include <algorithm>
#include <array>
#include <list>

namespace quarry {
namespace {

std::map<std::string, TensorBytes> Arrays(const QuantizedLayers& layers) {
  std::map<std::string, TensorBytes> tensors;
  for (const auto& [name, layer] : layers) {
    const std::vector<int64_t> groups = {layer.outputs, layer.groups()};
    tensors[name + ".codes"] = {{"I32", {layer.outputs, layer.words()}},
                                std::as_bytes(std::span(layer.codes))};
    tensors[name + ".scales"] = {{"F32", groups}, std::as_bytes(std::span(layer.scales))};
    tensors[name + ".zeros"] = {{"U8", groups}, std::as_bytes(std::span(layer.zeros))};
  }
  return tensors;
}

}  // namespace

QuantizedLayer EmptyLayer(const Grid& grid, int64_t outputs, int64_t inputs) {
  QuantizedLayer layer{grid, outputs, inputs};
  layer.codes.resize(outputs * layer.words());
  layer.scales.resize(outputs * layer.groups());
  layer.zeros.resize(layer.scales.size());
  return layer;
}

uint64_t QuantizedBytes(const Grid& grid, int64_t outputs, int64_t inputs) {
  return outputs * (inputs * grid.bits / 8 + 5 * grid.Groups(inputs));
}

void WriteQuantizedLayers(const fs::path& path, const QuantizedLayers& layers) {
  std::map<std::string, TensorBytes> tensors = Arrays(layers);
  std::list<std::array<float, 6>> grids;
  for (const auto& [name, layer] : layers) {
    const Grid& grid = layer.grid;
    grids.push_back({static_cast<float>(grid.bits), grid.symmetric ? 1.0F : 0.0F,
                     static_cast<float>(grid.number), grid.divisor, grid.balanced ? 1.0F : 0.0F,
                     static_cast<float>(grid.group_size)});
    tensors[name + ".grid"] = {{"F32", {6}}, std::as_bytes(std::span(grids.back()))};
  }
  WriteSafetensors(path, tensors);
}

TensorIndex IndexInMemory(const QuantizedLayers& layers) {
  TensorIndex index;
  for (const auto& [name, tensor] : Arrays(layers)) {
    const auto read = [all = tensor.bytes](uint64_t offset, std::span<std::byte> bytes) {
      std::ranges::copy(all.subspan(offset, bytes.size()), bytes.begin());
    };
    index[name] = {.type = tensor.type, .decoder = std::make_shared<TensorDecoder>(read)};
  }
  return index;
}

std::vector<std::string> QuantizedNames(const TensorIndex& index) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : index) {
    if (name.ends_with(".codes")) names.push_back(name.substr(0, name.rfind('.')));
  }
  return names;
}

StoredLayer LocateLayer(const TensorIndex& index, const std::string& name) {
  return {index.at(name + ".codes"), index.at(name + ".scales"), index.at(name + ".zeros")};
}

bool HasQuantizedLayer(const TensorIndex& index, const std::string& name) {
  return index.contains(name + ".codes");
}

QuantizedLayer ReadQuantizedLayer(const TensorIndex& index, const std::string& name) {
  const auto [codes, scales, zeros] = LocateLayer(index, name);
  const std::vector<float> grid = ReadValues<float>(index.at(name + ".grid"));
  const auto bits = static_cast<int>(grid.at(0));
  const int64_t inputs = codes.type.shape.at(1) * 32 / bits;
  return {{bits, static_cast<int64_t>(grid.at(5)), grid.at(1) != 0,
           static_cast<Number>(static_cast<int>(grid.at(2))), grid.at(3), grid.at(4) != 0},
          codes.type.shape.at(0),
          inputs,
          ReadValues<uint32_t>(codes),
          ReadValues<float>(scales),
          ReadValues<uint8_t>(zeros)};
}

}  // namespace quarry
