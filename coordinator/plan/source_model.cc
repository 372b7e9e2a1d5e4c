#include "coordinator/plan/source_model.h"

#include <functional>
#include <numeric>

namespace quarry {

SourceModel::SourceModel(const std::string& model, const DigestMemo& digests, JobGraph& graph)
    : source_(OpenModel(model, digests)), graph_(graph) {
  const std::optional<proto::HubRevision> revision = source_->revision();
  folder_.location = revision ? revision->id() + "@" + revision->commit() : model;
  folder_.names = source_->Names();
  folder_.read_file = [this](const std::string& name) {
    return source_->Read(name, 0, source_->Size(name));
  };
  folder_.read_header = [this](const std::string& name) {
    const fs::path path = fs::path(folder_.location) / name;
    names_[path] = name;
    return ReadSafetensorsIndex(path, source_->Size(name), [&](uint64_t offset, uint64_t count) {
      return source_->Read(name, offset, count);
    });
  };
  checkpoint_ = OpenCheckpoint(folder_);
}

int64_t SourceModel::size() const {
  int64_t sum = 0;
  for (const auto& [name, shape] : ModelTensors(architecture())) {
    sum += std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }
  return sum;
}

const proto::SourceFile& SourceModel::File(const std::string& name) {
  if (!files_.contains(name)) {
    graph_.SetOrigin(files_[name] = source_->Describe(name), source_->revision());
  }
  return files_[name];
}

proto::SourceTensor SourceModel::Tensor(const std::string& name) {
  const StoredTensor& stored = tensors().at(name);
  proto::SourceTensor tensor;
  *tensor.mutable_file() = File(names_.at(stored.path));
  tensor.set_dtype(stored.type.dtype);
  tensor.mutable_shape()->Add(stored.type.shape.begin(), stored.type.shape.end());
  tensor.set_offset(stored.offset);
  return tensor;
}

proto::Weights SourceModel::Weights(const TensorShapes& tensors) {
  proto::Weights weights;
  weights.set_architecture(ToJson(architecture()));
  for (const auto& [name, shape] : tensors) (*weights.mutable_tensors())[name] = Tensor(name);
  return weights;
}

}  // namespace quarry
