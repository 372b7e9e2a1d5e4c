#pragma once

#include <map>
#include <memory>
#include <string>

#include "coordinator/plan/job_graph.h"
#include "hub/source.h"
#include "model/checkpoint.h"
#include "model/layers.h"
#include "proto/tasks.pb.h"

namespace quarry {

// All of a config or the like. One past the limits is an InputError.
std::string ReadSmallFile(Source& source, const std::string& name);

// A recipe's model, in the terms that jobs use for it.
class SourceModel {
 public:
  SourceModel(const std::string& model, const DigestMemo& digests, JobGraph& graph);

  // With a Hub model pinned to its commit.
  const std::string& name() const { return folder_.location; }
  // Nothing for a folder.
  std::optional<proto::HubRevision> revision() const { return source_->revision(); }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  const ModelConfig& config() const { return checkpoint_.config; }
  const Architecture& architecture() const { return checkpoint_.config.architecture; }
  const ModelFolder& folder() const { return folder_; }
  const TensorIndex& tensors() const { return checkpoint_.tensors; }

  // The number of weights that the model computes with.
  int64_t size() const;

  const proto::SourceFile& File(const std::string& name);
  // The name of the file that holds a tensor.
  const std::string& FileOf(const std::string& tensor) const;

  // These read only the names.
  proto::Weights Weights(const TensorShapes& tensors);
  uint64_t Bytes(const TensorShapes& tensors) const;

 private:
  std::unique_ptr<Source> source_;
  JobGraph& graph_;
  std::map<std::string, proto::SourceFile> files_;
  // File names, by the paths in `checkpoint_`.
  std::map<fs::path, std::string> names_;
  ModelFolder folder_;
  Checkpoint checkpoint_;
  // Every job holds it.
  std::string architecture_json_;
};

}  // namespace quarry
