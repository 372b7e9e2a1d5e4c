#pragma once

#include <memory>

#include "model/weights.h"
#include "proto/tasks.pb.h"
#include "stages/formats/format.h"

namespace quarry {

// The model that a job computes with: the source, or an output that is read back from its files.
// The layers of the job's input "quantized", if it has one, stand in for the source's.
class JobWeights {
 public:
  JobWeights(const proto::Weights& weights, const JobContext& job);

  const Architecture& architecture() const { return architecture_; }

  // As for a graph that another tool wrote, which can only be run.
  bool empty() const { return tensors_.empty(); }

  // For tensors that stay in float, and may be too large to load whole.
  const StoredTensor& Stored(const std::string& name) const { return tensors_.at(name); }

  // Nothing if the layer is in float.
  std::optional<QuantizedLayer> Quantized(const std::string& layer) const;

  // Valid while this object lives. Quantized layers arrive on the job's device.
  TensorLoader loader() const;

 private:
  Architecture architecture_;
  std::unique_ptr<PackedModel> packed_;
  TensorIndex tensors_;
  TensorIndex quantized_;
};

}  // namespace quarry
