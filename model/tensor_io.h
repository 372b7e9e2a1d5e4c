#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <string>

#include "model/safetensors.h"

namespace quarry {

// Of a contiguous tensor on the host.
std::span<std::byte> Bytes(const at::Tensor& tensor);

// All in the stored type.
at::Tensor LoadTensor(const StoredTensor& stored);
// Parts along the first dimension. A range may reach past the end, and is then cut short.
at::Tensor LoadRows(const StoredTensor& stored, int64_t first, int64_t count);

// A tensor that is cut along its first dimension into one or more stored ones, or is held in a
// device's memory.
class TensorParts {
 public:
  TensorParts() = default;
  explicit TensorParts(std::vector<StoredTensor> parts);
  // It has no parts.
  explicit TensorParts(const at::Tensor& held);

  // The same, with rows that arrive on a device without the host waiting for them.
  TensorParts StreamedTo(at::Device device) const;
  // For rows that are read again and again: all are copied there now, if there is room to spare.
  TensorParts HeldOn(at::Device device) const;

  // Whether both came from one tensor.
  bool IsSame(const TensorParts& other) const;

  const std::vector<StoredTensor>& parts() const { return parts_; }
  const std::vector<int64_t>& shape() const { return shape_; }

  // As LoadRows, and the same for any rows. The caller may change the result.
  at::Tensor Load(int64_t first, int64_t count) const;
  at::Tensor Gather(std::span<const int64_t> rows) const;

  // With the first two dimensions as one.
  TensorParts Flatten() const;

 private:
  void Read(std::span<const int64_t> rows, const at::Tensor& tensor) const;

  std::vector<StoredTensor> parts_;
  std::vector<int64_t> shape_;
  std::optional<at::Device> device_;
  at::Tensor held_;
};

// This, and TensorFile, take tensors from any device.
void SaveTensors(const fs::path& path, const std::map<std::string, at::Tensor>& tensors);

// A file of one tensor, written a few rows at a time.
class TensorFile {
 public:
  TensorFile(const fs::path& path, const std::string& name, at::ScalarType type,
             const std::vector<int64_t>& shape);

  // Stores `values`, in the file's type, from row `first` on.
  void WriteRows(int64_t first, const at::Tensor& values) const;

  const StoredTensor& stored() const { return writer_.index().begin()->second; }
  const File& file() const { return writer_.file(); }

 private:
  SafetensorsWriter writer_;
};

// The one tensor in such a file.
StoredTensor OpenTensorFile(const fs::path& path);

}  // namespace quarry
