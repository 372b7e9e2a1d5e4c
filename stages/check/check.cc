#include <algorithm>
#include <limits>

#include "base/error.h"
#include "hub/digest_memo.h"
#include "model/layers.h"
#include "proto/tasks.pb.h"
#include "stages/source_tensors.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Without their sign, floats are ordered as their bit patterns are, with NaN above infinity.
template <typename Bits>
bool Reaches(const StoredTensor& tensor, Bits limit) {
  constexpr uint64_t kChunkBytes = 1 << 18;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
  std::vector<Bits> values;
  int reached = 0;
  for (uint64_t done = 0; done < tensor.type.bytes(); done += kChunkBytes) {
    values.resize(std::min(kChunkBytes, tensor.type.bytes() - done) / sizeof(Bits));
    ReadBytes(tensor, std::as_writable_bytes(std::span(values)), done);
#pragma omp simd reduction(| : reached)
    for (size_t i = 0; i < values.size(); ++i) reached |= (values[i] & kMagnitude) >= limit ? 1 : 0;
  }
  return reached != 0;
}

// The limit is 65,536 in each type: beyond it, a weight's fp16 scale could overflow.
bool IsSound(const StoredTensor& tensor) {
  if (tensor.type.dtype == "F32") return !Reaches<uint32_t>(tensor, 0x47800000);
  return !Reaches<uint16_t>(tensor, tensor.type.dtype == "BF16" ? 0x4780 : 0x7C00);
}

}  // namespace

void RunCheck(JobContext& job) {
  const auto task = job.Settings<proto::CheckTask>();
  const TensorShapes used = ModelTensors(ArchitectureFromJson(task.weights().architecture()));
  const proto::SourceFile& file = task.weights().files(task.file());
  TensorIndex tensors = LocateTensors(task.weights());
  std::erase_if(tensors, [&, path = CheckedPath(file)](const auto& tensor) {
    return tensor.second.path != path || !used.contains(tensor.first);
  });
  double done = 0;
  for (const auto& [name, tensor] : tensors) {
    if (!IsSound(tensor)) {
      throw InputError(
          "{} in {} has a weight that is NaN, infinite or beyond 65,536; download or copy the "
          "file again, or mend the checkpoint",
          name, file.name());
    }
    job.ReportProgress(++done / static_cast<double>(tensors.size()), std::nullopt);
  }
}

}  // namespace quarry
