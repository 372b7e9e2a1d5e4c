#pragma once

#include <functional>
#include <optional>
#include <span>

#include "model/ops.h"
#include "model/tensor_io.h"

namespace quarry {

// Of cached activations.
inline constexpr at::ScalarType kStoredType = at::kBFloat16;

// For `ops` to read once, or again and again.
TensorParts Streamed(const TensorParts& samples, const Ops& ops);
TensorParts Held(const TensorParts& samples, const Ops& ops);

// Gathers [samples, tokens, width] in kStoredType, for `ops` to read again and again.
class SampleWriter {
 public:
  // It may use a file at `path`.
  SampleWriter(const Ops& ops, const fs::path& path, const std::vector<int64_t>& shape);

  // Whole samples, in any shape.
  void Write(int64_t first, const at::Tensor& values) const;
  TensorParts samples() const;

 private:
  const Ops& ops_;
  at::Tensor held_;
  std::optional<TensorFile> file_;
};

// Calls `visit` with each slice of `samples`.
void ForEachSlice(const Ops& ops, std::span<const int64_t> samples, int64_t tokens,
                  const std::function<void(std::span<const int64_t>)>& visit);

// 0, 1, 2 and so on.
std::vector<int64_t> AllSamples(int64_t count);

}  // namespace quarry
