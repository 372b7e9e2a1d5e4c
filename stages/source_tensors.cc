#include "stages/source_tensors.h"

#include "hub/digest_memo.h"

namespace quarry {

TensorIndex LocateTensors(const SourceTensors& tensors) {
  std::map<std::string, fs::path> checked;
  TensorIndex index;
  for (const auto& [name, tensor] : tensors) {
    fs::path& path = checked[tensor.file().path()];
    if (path.empty()) path = CheckedPath(tensor.file());
    index[name] = {
        {tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}}, path, tensor.offset()};
  }
  return index;
}

}  // namespace quarry
