#pragma once

#include "model/tensor_io.h"
#include "stages/stage.h"

namespace quarry {

// The tensor that input `name` holds in its parts' `file`.
TensorParts OpenParts(const JobContext& job, const std::string& name,
                      const std::string& file = kHiddenFile);

// An InputError otherwise. `unit` is for the message.
void RequireFinite(const at::Tensor& activations, const std::string& unit);

// Writes what leaves a unit, to one kHiddenFile for each part.
class HiddenWriter {
 public:
  // `unit` is for messages.
  HiddenWriter(std::string unit, at::ScalarType type) : unit_(std::move(unit)), type_(type) {}

  // `shape` is [samples, tokens, width].
  void AddPart(const fs::path& path, const std::vector<int64_t>& shape);

  // The samples from `first` on, which lie in one part. Values that are not finite are an
  // InputError.
  void Write(int64_t first, const at::Tensor& values) const;

 private:
  std::string unit_;
  at::ScalarType type_;
  std::vector<TensorFile> parts_;
};

}  // namespace quarry
