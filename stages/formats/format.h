#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "model/safetensors.h"
#include "proto/tasks.pb.h"
#include "quant/quantized_layer.h"
#include "stages/stage.h"

namespace quarry {

// By whole layer name.
using LayerGrids = google::protobuf::Map<std::string, proto::Grid>;

// An output folder read back as its runtime would read it: from its own config and files alone.
class PackedModel {
 public:
  virtual ~PackedModel() = default;

  // Every stored tensor; those left in float have their checkpoint names.
  virtual const TensorIndex& tensors() const = 0;

  // Nothing if the layer is stored in float.
  virtual std::optional<QuantizedLayer> Unpack(const std::string& layer) const = 0;
};

// One kind of output folder.
class Format {
 public:
  virtual ~Format() = default;

  virtual std::string_view name() const = 0;
  // Rises whenever the same layers would be written differently.
  virtual uint32_t version() const = 0;

  // The variant of the format that can hold all these layers.
  virtual std::string ChooseLayout(const LayerGrids& layers) const = 0;
  virtual uint64_t PackedBytes(int64_t outputs, int64_t inputs, const proto::Grid& grid) const = 0;

  // The stages "pack" and "assemble".
  virtual void Pack(const proto::PackTask& task, const QuantizedLayers& layers,
                    JobContext& job) const = 0;
  virtual void Assemble(const proto::AssembleTask& task, JobContext& job) const = 0;

  virtual std::unique_ptr<PackedModel> Open(const Files& files) const = 0;
};

// An unknown name is an InputError.
const Format& FindFormat(std::string_view name);

}  // namespace quarry
