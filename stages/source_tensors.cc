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

}  // namespace quarry
