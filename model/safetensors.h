#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace quarry {

struct TensorType {
  // As safetensors spells it: "BF16".
  std::string dtype;
  std::vector<int64_t> shape;

  int64_t elements() const;
  uint64_t bytes() const;
  bool operator==(const TensorType&) const = default;
};

// Works out a tensor's bytes from others.
struct TensorDecoder {
  std::function<void(uint64_t offset, std::span<std::byte> bytes)> read;
  // A file that it reads besides the tensor's own.
  fs::path also_reads;
};

// Where a tensor's bytes lie.
struct StoredTensor {
  TensorType type;
  fs::path path;
  // From the start of the file, or of what the decoder gives.
  uint64_t offset = 0;
  std::shared_ptr<const TensorDecoder> decoder;
};

using TensorIndex = std::map<std::string, StoredTensor>;

// An InputError unless the tensor has the shape that a model's config implies.
void RequireShape(const std::string& name, const StoredTensor& tensor,
                  const std::vector<int64_t>& shape);

// Fills `bytes` from `offset` bytes into the tensor. `file`, if given, is its path, opened.
void ReadBytes(const StoredTensor& tensor, std::span<std::byte> bytes, uint64_t offset = 0,
               const File* file = nullptr);

// From any float type that scales are stored in. Plain bytes count as E8M0.
std::vector<float> ReadFloats(const StoredTensor& tensor);

template <typename T>
std::vector<T> ReadValues(const StoredTensor& tensor) {
  std::vector<T> values(tensor.type.bytes() / sizeof(T));
  ReadBytes(tensor, std::as_writable_bytes(std::span(values)));
  return values;
}

// Lists a file's tensors from its header. A malformed or cut file is an InputError.
TensorIndex ReadSafetensorsIndex(const fs::path& path);

// The same for a file of `size` bytes that is reached through `read(offset, count)`.
TensorIndex ReadSafetensorsIndex(const fs::path& path, uint64_t size,
                                 const std::function<std::string(uint64_t, uint64_t)>& read);

// Writes a safetensors file piece by piece, in any order and from any thread. Equal tensors give
// equal bytes.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, const std::map<std::string, TensorType>& tensors);

  // `offset` counts bytes from the start of the tensor. Writing past its end throws.
  void Write(const std::string& name, std::span<const std::byte> bytes, uint64_t offset = 0) const;

  const TensorIndex& index() const { return index_; }
  const File& file() const { return file_; }

 private:
  File file_;
  TensorIndex index_;
};

// A view of a tensor in memory.
struct TensorBytes {
  TensorType type;
  std::span<const std::byte> bytes;
};

void WriteSafetensors(const fs::path& path, const std::map<std::string, TensorBytes>& tensors);

// Plain structs as the rows of a tensor, and back.
template <typename Record>
TensorBytes Records(const std::vector<Record>& records) {
  static_assert(std::is_trivially_copyable_v<Record>);
  return {{"U8", {std::ssize(records), sizeof(Record)}}, std::as_bytes(std::span(records))};
}

template <typename Record>
std::vector<Record> ReadRecords(const fs::path& path, const std::string& name) {
  return ReadValues<Record>(ReadSafetensorsIndex(path).at(name));
}

}  // namespace quarry
