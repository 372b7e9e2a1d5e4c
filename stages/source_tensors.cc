#include "stages/source_tensors.h"

#include "hub/digest_memo.h"
#include "model/source_view.h"

namespace quarry {

TensorIndex LocateTensors(const proto::Weights& weights) {
  TensorIndex index;
  for (const proto::SourceFile& file : weights.files()) {
    index.merge(ReadSafetensorsIndex(CheckedPath(file)));
  }
  return ViewSource(std::move(index), ArchitectureFromJson(weights.architecture()));
}

SideFiles ReadSideFiles(const google::protobuf::RepeatedPtrField<proto::SourceFile>& files) {
  SideFiles contents;
  for (const proto::SourceFile& file : files) contents[file.name()] = ReadFile(CheckedPath(file));
  return contents;
}

TensorIndex IndexParts(const JobContext& job, const std::string& input, const char* file) {
  TensorIndex index;
  for (const fs::path& part : job.Parts(input, file)) index.merge(ReadSafetensorsIndex(part));
  return index;
}

}  // namespace quarry
