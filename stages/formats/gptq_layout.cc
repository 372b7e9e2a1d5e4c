#include "stages/formats/gptq_layout.h"

#include "stages/formats/bit_stream.h"

namespace quarry {

std::map<std::string, TensorType> GptqShape::Tensors() const {
  return {{"qweight", {"I32", {inputs * bits / 32, outputs}}},
          {"qzeros", {"I32", {groups, outputs * bits / 32}}},
          {"scales", {"F16", {groups, outputs}}}};
}

GptqLayer PackGptq(const QuantizedLayer& layer, const GptqShape& shape) {
  const auto [outputs, inputs, groups, bits, zero_offset] = shape;
  GptqLayer packed{std::vector<uint32_t>(outputs * inputs * bits / 32),
                   std::vector<uint32_t>(groups * outputs * bits / 32),
                   std::vector<uint16_t>(groups * outputs)};
  for (int64_t row = 0; row < outputs; ++row) {
    PackBits(std::span(layer.codes).subspan(row * inputs, inputs), bits, &packed.qweight[row],
             outputs);
  }
  std::vector<uint8_t> zeros(outputs);
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t row = 0; row < outputs; ++row) {
      zeros[row] = layer.zeros[row * groups + group] - zero_offset;
      packed.scales[group * outputs + row] = layer.scales[row * groups + group];
    }
    PackBits(zeros, bits, &packed.qzeros[group * outputs * bits / 32], 1);
  }
  return packed;
}

QuantizedLayer UnpackGptq(const GptqLayer& packed, const GptqShape& shape) {
  const auto [outputs, inputs, groups, bits, zero_offset] = shape;
  QuantizedLayer layer{outputs, inputs, std::vector<uint8_t>(outputs * inputs),
                       std::vector<uint16_t>(outputs * groups),
                       std::vector<uint8_t>(outputs * groups)};
  for (int64_t row = 0; row < outputs; ++row) {
    UnpackBits(&packed.qweight[row], outputs, bits,
               std::span(layer.codes).subspan(row * inputs, inputs));
  }
  std::vector<uint8_t> zeros(outputs);
  for (int64_t group = 0; group < groups; ++group) {
    UnpackBits(&packed.qzeros[group * outputs * bits / 32], 1, bits, zeros);
    for (int64_t row = 0; row < outputs; ++row) {
      layer.zeros[row * groups + group] = zeros[row] + zero_offset;
      layer.scales[row * groups + group] = packed.scales[group * outputs + row];
    }
  }
  return layer;
}

}  // namespace quarry
