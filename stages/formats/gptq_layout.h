#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "model/safetensors.h"
#include "quant/quantized_layer.h"

namespace quarry {

// A layer as GPTQ's tensors hold it.
struct GptqLayer {
  // [inputs * bits / 32, outputs].
  std::vector<uint32_t> qweight;
  // [groups, outputs * bits / 32], each less `zero_offset`.
  std::vector<uint32_t> qzeros;
  // [groups, outputs].
  std::vector<uint16_t> scales;
};

struct GptqShape {
  int64_t outputs;
  int64_t inputs;
  int64_t groups;
  int bits;
  // The original format stores each zero point less one.
  int zero_offset;

  // By suffix: "qweight", "qzeros", "scales".
  std::map<std::string, TensorType> Tensors() const;
};

GptqLayer PackGptq(const QuantizedLayer& layer, const GptqShape& shape);
QuantizedLayer UnpackGptq(const GptqLayer& packed, const GptqShape& shape);

}  // namespace quarry
