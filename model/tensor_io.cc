#include "model/tensor_io.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace quarry {
namespace {

struct NamedType {
  std::string_view name;
  at::ScalarType type;
};

constexpr std::array<NamedType, 7> kTypes = {{{"BF16", at::kBFloat16},
                                              {"F16", at::kHalf},
                                              {"F32", at::kFloat},
                                              {"F64", at::kDouble},
                                              {"I32", at::kInt},
                                              {"I64", at::kLong},
                                              {"U8", at::kByte}}};

template <typename Key, typename Field>
const NamedType& FindType(const Key& key, Field field) {
  const auto* found = std::ranges::find(kTypes, key, field);
  TORCH_CHECK(found != kTypes.end(), "unsupported tensor type ", key);
  return *found;
}

at::ScalarType TypeOf(const StoredTensor& stored) {
  return FindType(stored.type.dtype, &NamedType::name).type;
}

TensorType Describe(at::ScalarType type, at::IntArrayRef shape) {
  return {std::string(FindType(type, &NamedType::type).name), shape.vec()};
}

std::span<std::byte> Bytes(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous());
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

uint64_t RowBytes(const StoredTensor& stored) {
  return stored.type.bytes() / stored.type.shape.at(0);
}

at::Tensor EmptyRows(const StoredTensor& stored, int64_t count) {
  std::vector<int64_t> shape = stored.type.shape;
  shape.at(0) = count;
  return at::empty(shape, TypeOf(stored));
}

}  // namespace

at::Tensor LoadTensor(const StoredTensor& stored) {
  at::Tensor tensor = at::empty(stored.type.shape, TypeOf(stored));
  ReadBytes(stored, Bytes(tensor));
  return tensor;
}

at::Tensor LoadRows(const StoredTensor& stored, int64_t first, int64_t count) {
  at::Tensor tensor = EmptyRows(stored, std::min(count, stored.type.shape.at(0) - first));
  ReadBytes(stored, Bytes(tensor), first * RowBytes(stored));
  return tensor;
}

TensorParts::TensorParts(std::vector<StoredTensor> parts)
    : parts_(std::move(parts)), shape_(parts_.at(0).type.shape) {
  for (const StoredTensor& part : std::span(parts_).subspan(1)) shape_[0] += part.type.shape[0];
}

at::Tensor TensorParts::Load(int64_t first, int64_t count) const {
  std::vector<int64_t> rows(std::min(count, shape_[0] - first));
  std::iota(rows.begin(), rows.end(), first);
  return Gather(rows);
}

at::Tensor TensorParts::Gather(std::span<const int64_t> rows) const {
  at::Tensor tensor = EmptyRows(parts_[0], std::ssize(rows));
  const uint64_t size = RowBytes(parts_[0]);
  std::optional<File> file;
  for (size_t i = 0; i < rows.size(); ++i) {
    TORCH_CHECK(rows[i] >= 0 && rows[i] < shape_[0], "no row ", rows[i]);
    int64_t row = rows[i];
    size_t part = 0;
    while (row >= parts_[part].type.shape[0]) row -= parts_[part++].type.shape[0];
    if (!file || file->path() != parts_[part].path) file = File::Open(parts_[part].path);
    ReadBytes(parts_[part], Bytes(tensor).subspan(i * size, size), row * size, &*file);
  }
  return tensor;
}

TensorParts TensorParts::Flatten() const {
  std::vector<StoredTensor> parts = parts_;
  for (StoredTensor& part : parts) {
    std::vector<int64_t>& shape = part.type.shape;
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  return TensorParts(std::move(parts));
}

void SaveTensors(const fs::path& path, const std::map<std::string, at::Tensor>& tensors) {
  std::map<std::string, TensorBytes> views;
  for (const auto& [name, tensor] : tensors) {
    views[name] = {Describe(tensor.scalar_type(), tensor.sizes()), Bytes(tensor)};
  }
  WriteSafetensors(path, views);
}

TensorFile::TensorFile(const fs::path& path, const std::string& name, at::ScalarType type,
                       const std::vector<int64_t>& shape)
    : writer_(path, {{name, Describe(type, shape)}}) {}

void TensorFile::WriteRows(int64_t first, const at::Tensor& values) const {
  const at::Tensor converted = values.to(TypeOf(stored())).contiguous();
  writer_.Write(writer_.index().begin()->first, Bytes(converted), first * RowBytes(stored()));
}

StoredTensor OpenTensorFile(const fs::path& path) {
  const TensorIndex index = ReadSafetensorsIndex(path);
  TORCH_CHECK(index.size() == 1, path.string(), " should hold one tensor");
  return index.begin()->second;
}

}  // namespace quarry
