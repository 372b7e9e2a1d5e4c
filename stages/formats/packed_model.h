#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "model/safetensors.h"
#include "quant/quantized_layer.h"
#include "stages/stage.h"

namespace quarry {

// An output folder read back as its runtime would read it: from its own config and files alone.
class PackedModel {
 public:
  virtual ~PackedModel() = default;

  // Every stored tensor; those left in float have their checkpoint names.
  virtual const TensorIndex& tensors() const = 0;

  // Nothing if the layer is stored in float.
  virtual std::optional<QuantizedLayer> Unpack(const std::string& layer) const = 0;
};

std::unique_ptr<PackedModel> OpenPackedModel(std::string_view format, const Files& files);

}  // namespace quarry
