#include "coordinator/plan/source_model.h"

#include <functional>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/json_depth.h"

namespace quarry {
namespace {

uint64_t SmallSize(const Source& source, const std::string& name) {
  constexpr uint64_t kLongest = 256 << 20;
  if (source.Size(name) <= kLongest) return source.Size(name);
  throw InputError("{} is larger than a config or a tokenizer may be (256 MiB)", name);
}

}  // namespace

std::string ReadSmallFile(Source& source, const std::string& name) {
  std::string text = source.Read(name, 0, SmallSize(source, name));
  if (name.ends_with(".json")) RequireShallowJson(text, name);
  return text;
}

SourceModel::SourceModel(const std::string& model, const DigestMemo& digests, JobGraph& graph)
    : source_(OpenModel(model, digests)), graph_(graph) {
  const std::optional<proto::HubRevision> revision = source_->revision();
  folder_.location = revision ? revision->id() + "@" + revision->commit() : model;
  folder_.names = source_->Names();
  // Jobs read these by themselves.
  for (const std::string& name : folder_.names) {
    if (IsSideFile(name)) SmallSize(*source_, name);
  }
  folder_.read_file = std::bind_front(ReadSmallFile, std::ref(*source_));
  folder_.read_header = [this](const std::string& name) {
    const fs::path path = fs::path(folder_.location) / name;
    names_[path] = name;
    return ReadSafetensorsIndex(path, source_->Size(name), [&](uint64_t offset, uint64_t count) {
      return source_->Read(name, offset, count);
    });
  };
  checkpoint_ = OpenCheckpoint(folder_);
  architecture_json_ = ToJson(architecture());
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

const std::string& SourceModel::FileOf(const std::string& tensor) const {
  return names_.at(tensors().at(tensor).path);
}

proto::Weights SourceModel::Weights(const TensorShapes& wanted) {
  std::set<std::string> files;
  for (const auto& [name, shape] : wanted) {
    files.insert(FileOf(name));
    if (const auto& decoder = tensors().at(name).decoder)
      files.insert(names_.at(decoder->also_reads));
  }
  proto::Weights weights;
  weights.set_architecture(architecture_json_);
  for (const std::string& name : files) *weights.add_files() = File(name);
  return weights;
}

uint64_t SourceModel::Bytes(const TensorShapes& wanted) const {
  uint64_t bytes = 0;
  for (const auto& [name, shape] : wanted) bytes += tensors().at(name).type.bytes();
  return bytes;
}

}  // namespace quarry
