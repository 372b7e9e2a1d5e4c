#include "stages/job_weights.h"

#include "model/tensor_io.h"
#include "stages/device.h"
#include "stages/source_tensors.h"

namespace quarry {

JobWeights::JobWeights(const proto::Weights& weights, const JobContext& job)
    : architecture_(ArchitectureFromJson(weights.architecture())),
      quantized_(IndexParts(job, "quantized", kQuantizedFile)) {
  if (!weights.format().empty()) {
    packed_ = FindFormat(weights.format()).Open(job.AllOf("model"), architecture_);
    tensors_ = packed_->tensors();
  }
  tensors_.merge(LocateTensors(weights));
  // Other tools drop a head that repeats the embedding, or add one in another precision.
  if (packed_) architecture_.tied = !tensors_.contains(architecture_.head_layer + ".weight");
}

std::optional<QuantizedLayer> JobWeights::Quantized(const std::string& layer) const {
  if (HasQuantizedLayer(quantized_, layer)) return ReadQuantizedLayer(quantized_, layer);
  return packed_ ? packed_->Unpack(layer) : std::nullopt;
}

TensorLoader JobWeights::loader() const {
  return [this](const std::string& name) {
    const auto layer =
        name.ends_with(".weight") ? Quantized(name.substr(0, name.rfind('.'))) : std::nullopt;
    return layer ? DequantizeForJob(*layer, 0, layer->outputs) : LoadTensor(Stored(name));
  };
}

}  // namespace quarry
