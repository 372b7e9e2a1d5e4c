#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "model/safetensors.h"
#include "quant/grid.h"

namespace quarry {

// The one form that every method yields and every format repacks without rounding again.
struct QuantizedLayer {
  Grid grid;
  int64_t outputs = 0;
  int64_t inputs = 0;
  // [outputs, words]: each row's codes, as quant/bit_stream.h packs them.
  std::vector<uint32_t> codes;
  // [outputs, groups].
  std::vector<float> scales;
  std::vector<uint8_t> zeros;

  int64_t words() const { return inputs * grid.bits / 32; }
  int64_t groups() const { return grid.Groups(inputs); }
  bool operator==(const QuantizedLayer&) const = default;
};

// With room for all rows.
QuantizedLayer EmptyLayer(const Grid& grid, int64_t outputs, int64_t inputs);

// In memory, or in a file.
uint64_t QuantizedBytes(const Grid& grid, int64_t outputs, int64_t inputs);

// By whole layer name.
using QuantizedLayers = std::map<std::string, QuantizedLayer>;

// Safetensors with LAYER.codes, LAYER.scales, LAYER.zeros and LAYER.grid.
void WriteQuantizedLayers(const fs::path& path, const QuantizedLayers& layers);

// For LocateLayer, in place of the index of such a file. Valid while the layers live.
TensorIndex IndexInMemory(const QuantizedLayers& layers);

// These take the index of such files.
std::vector<std::string> QuantizedNames(const TensorIndex& index);
struct StoredLayer {
  const StoredTensor& codes;
  const StoredTensor& scales;
  const StoredTensor& zeros;
};
StoredLayer LocateLayer(const TensorIndex& index, const std::string& name);
bool HasQuantizedLayer(const TensorIndex& index, const std::string& name);
QuantizedLayer ReadQuantizedLayer(const TensorIndex& index, const std::string& name);

}  // namespace quarry
