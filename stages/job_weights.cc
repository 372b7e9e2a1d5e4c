#include "stages/job_weights.h"

#include "model/tensor_io.h"
#include "quant/quantized_matrix.h"
#include "stages/source_tensors.h"

namespace quarry {

JobWeights::JobWeights(const proto::Weights& weights, const JobContext& job)
    : architecture_(ArchitectureFromJson(weights.architecture())) {
  if (!weights.format().empty())
    packed_ = FindFormat(weights.format()).Open(job.inputs().at("model"));
  tensors_ = packed_ ? packed_->tensors() : LocateTensors(weights.tensors());
  if (job.inputs().contains("quantized")) {
    quantized_ = ReadQuantizedLayers(job.Input("quantized", kQuantizedFile));
  }
}

TensorLoader JobWeights::loader() const {
  return [this](const std::string& name) { return Load(name); };
}

at::Tensor JobWeights::Load(const std::string& name) const {
  const std::string layer = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : "";
  if (const auto found = quantized_.find(layer); found != quantized_.end()) {
    return ToMatrix(found->second).Dequantize();
  }
  if (packed_ && !tensors_.contains(name)) {
    if (const auto unpacked = packed_->Unpack(layer)) return ToMatrix(*unpacked).Dequantize();
  }
  return LoadTensor(Stored(name));
}

}  // namespace quarry
