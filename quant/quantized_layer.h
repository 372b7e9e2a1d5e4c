#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"

namespace quarry {

// The one form that every method yields and every format repacks without rounding again.
struct QuantizedLayer {
  int64_t outputs = 0;
  int64_t inputs = 0;
  // [outputs, inputs].
  std::vector<uint8_t> codes;
  // [outputs, groups]; the scales are fp16 bit patterns.
  std::vector<uint16_t> scales;
  std::vector<uint8_t> zeros;

  int64_t groups() const { return static_cast<int64_t>(scales.size()) / outputs; }
  bool operator==(const QuantizedLayer&) const = default;
};

// By whole layer name.
using QuantizedLayers = std::map<std::string, QuantizedLayer>;

// Safetensors with LAYER.codes, LAYER.scales and LAYER.zeros.
void WriteQuantizedLayers(const fs::path& path, const QuantizedLayers& layers);
QuantizedLayers ReadQuantizedLayers(const fs::path& path);

}  // namespace quarry
