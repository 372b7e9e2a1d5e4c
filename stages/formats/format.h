#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "model/architecture.h"
#include "proto/tasks.pb.h"
#include "quant/quantized_layer.h"
#include "stages/stage.h"

namespace quarry {

// By whole layer name.
using LayerGrids = google::protobuf::Map<std::string, proto::Grid>;

// An output folder read back from its own files alone.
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

  // The variant of the format that can hold all these layers. If there is none, or the format's own
  // loader would fail on it, an InputError that names the nearest thing that works. What only some
  // runtimes cannot load goes into `notes`.
  virtual std::string ChooseLayout(const Architecture& architecture, const LayerGrids& layers,
                                   std::set<std::string>& notes) const = 0;
  virtual uint64_t PackedBytes(const std::string& layout, const Grid& grid, int64_t outputs,
                               int64_t inputs) const = 0;

  // The stages "pack" and "assemble". `quantized` is the index of a file of QuantizedLayers.
  virtual void Pack(const proto::PackTask& task, const TensorIndex& quantized,
                    JobContext& job) const = 0;
  virtual void Assemble(const proto::AssembleTask& task, JobContext& job) const = 0;

  virtual std::unique_ptr<PackedModel> Open(const Files& files) const = 0;
};

// An unknown name is an InputError.
const Format& FindFormat(std::string_view name);

}  // namespace quarry
