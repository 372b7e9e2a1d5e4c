#include "stages/hidden.h"

#include <cmath>

#include "base/error.h"

namespace quarry {

TensorParts OpenParts(const JobContext& job, const std::string& name, const std::string& file) {
  std::vector<StoredTensor> parts;
  for (const fs::path& path : job.Parts(name, file)) parts.push_back(OpenTensorFile(path));
  return TensorParts(std::move(parts));
}

void RequireFinite(const at::Tensor& activations, const std::string& unit) {
  if (!std::isfinite(activations.sum(at::kFloat).item<float>())) {
    throw InputError("the activations of {} overflow; check the model's weights and config", unit);
  }
}

void HiddenWriter::AddPart(const fs::path& path, const std::vector<int64_t>& shape) {
  parts_.emplace_back(path, "hidden", type_, shape);
}

void HiddenWriter::Write(int64_t first, const at::Tensor& values) const {
  RequireFinite(values, unit_);
  // Only the last part can be shorter.
  const int64_t size = parts_.front().stored().type.shape[0];
  const TensorFile& part = parts_.at(first / size);
  part.WriteRows(first % size, values);
  part.file().StartWriteback();
}

}  // namespace quarry
