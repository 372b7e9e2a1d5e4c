#include "quant/samples.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "model/device.h"
#include "model/sizes.h"

namespace quarry {

TensorParts Streamed(const TensorParts& samples, const Ops& ops) {
  return ops.on_device() ? samples.StreamedTo(ops.device()) : samples;
}

TensorParts Held(const TensorParts& samples, const Ops& ops) {
  return ops.on_device() ? samples.HeldOn(ops.device()) : samples;
}

SampleWriter::SampleWriter(const Ops& ops, const fs::path& path, const std::vector<int64_t>& shape)
    : ops_(ops) {
  const uint64_t bytes = c10::multiply_integers(shape) * c10::elementSize(kStoredType);
  if (ops.on_device() && IsWorthHolding(bytes, ops.device())) {
    held_ = at::empty(shape, ops.options(kStoredType));
  } else {
    file_.emplace(path, "samples", kStoredType, shape);
  }
}

void SampleWriter::Write(int64_t first, const at::Tensor& values) const {
  if (file_) return file_->WriteRows(first, values);
  held_.flatten().narrow(0, first * held_.stride(0), values.numel()).copy_(values.flatten());
}

TensorParts SampleWriter::samples() const {
  return file_ ? Streamed(TensorParts({file_->stored()}), ops_) : TensorParts(held_);
}

void ForEachSlice(const Ops& ops, std::span<const int64_t> samples, int64_t tokens,
                  const std::function<void(std::span<const int64_t>)>& visit) {
  const size_t size = SliceSamples(tokens, ops.on_device());
  for (size_t first = 0; first < samples.size(); first += size) {
    visit(samples.subspan(first, std::min(size, samples.size() - first)));
  }
}

std::vector<int64_t> AllSamples(int64_t count) {
  std::vector<int64_t> samples(count);
  std::iota(samples.begin(), samples.end(), 0);
  return samples;
}

}  // namespace quarry
