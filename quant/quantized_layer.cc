#include "quant/quantized_layer.h"

#include "model/safetensors.h"

namespace quarry {

void WriteQuantizedLayers(const fs::path& path, const QuantizedLayers& layers) {
  std::map<std::string, TensorBytes> tensors;
  for (const auto& [name, layer] : layers) {
    const std::vector<int64_t> groups = {layer.outputs, layer.groups()};
    tensors[name + ".codes"] = {{"U8", {layer.outputs, layer.inputs}},
                                std::as_bytes(std::span(layer.codes))};
    tensors[name + ".scales"] = {{"F16", groups}, std::as_bytes(std::span(layer.scales))};
    tensors[name + ".zeros"] = {{"U8", groups}, std::as_bytes(std::span(layer.zeros))};
  }
  WriteSafetensors(path, tensors);
}

QuantizedLayers ReadQuantizedLayers(const fs::path& path) {
  const TensorIndex index = ReadSafetensorsIndex(path);
  QuantizedLayers layers;
  for (const auto& [tensor, codes] : index) {
    if (!tensor.ends_with(".codes")) continue;
    const std::string name = tensor.substr(0, tensor.rfind('.'));
    layers[name] = {codes.type.shape.at(0), codes.type.shape.at(1), ReadValues<uint8_t>(codes),
                    ReadValues<uint16_t>(index.at(name + ".scales")),
                    ReadValues<uint8_t>(index.at(name + ".zeros"))};
  }
  return layers;
}

}  // namespace quarry
