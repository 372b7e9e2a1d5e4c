#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <span>
#include <string>

#include "model/safetensors.h"

namespace quarry {

// All in the stored type.
at::Tensor LoadTensor(const StoredTensor& stored);
// Parts along the first dimension. A range may reach past the end, and is then cut short.
at::Tensor LoadRows(const StoredTensor& stored, int64_t first, int64_t count);
at::Tensor GatherRows(const StoredTensor& stored, std::span<const int64_t> rows);

void SaveTensors(const fs::path& path, const std::map<std::string, at::Tensor>& tensors);

// A file of one tensor, written a few rows at a time.
class TensorFile {
 public:
  TensorFile(const fs::path& path, const std::string& name, at::ScalarType type,
             const std::vector<int64_t>& shape);

  // Stores `values`, in the file's type, from row `first` on.
  void WriteRows(int64_t first, const at::Tensor& values) const;

  const StoredTensor& stored() const { return writer_.index().begin()->second; }

 private:
  SafetensorsWriter writer_;
};

// The one tensor in such a file.
StoredTensor OpenTensorFile(const fs::path& path);

}  // namespace quarry
