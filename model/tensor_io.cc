#include "model/tensor_io.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "model/cpu/parallel.h"
#include "model/device.h"

namespace quarry {
namespace {

constexpr int64_t kBytesPerTask = 1 << 21;
constexpr int64_t kBytesPerUpload = 1 << 27;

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

uint64_t RowBytes(const StoredTensor& stored) {
  return stored.type.bytes() / stored.type.shape.at(0);
}

at::Tensor EmptyRows(const StoredTensor& stored, int64_t count) {
  std::vector<int64_t> shape = stored.type.shape;
  shape.at(0) = count;
  return at::empty(shape, TypeOf(stored));
}

// Calls `read(first, count)` on all threads, for runs of `items` that have this size each.
void ReadInTasks(int64_t items, int64_t size, const std::function<void(int64_t, int64_t)>& read) {
  const int64_t run = CeilDiv(kBytesPerTask, size);
  ParallelFor(CeilDiv(items, run),
              [&](int64_t task) { read(task * run, std::min(run, items - task * run)); });
}

}  // namespace

std::span<std::byte> Bytes(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous());
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

at::Tensor LoadTensor(const StoredTensor& stored) {
  at::Tensor tensor = at::empty(stored.type.shape, TypeOf(stored));
  const std::span<std::byte> bytes = Bytes(tensor);
  if (stored.decoder || std::ssize(bytes) <= kBytesPerTask) {
    ReadBytes(stored, bytes);
    return tensor;
  }
  const File file = File::Open(stored.path);
  ReadInTasks(std::ssize(bytes), 1, [&](int64_t first, int64_t count) {
    ReadBytes(stored, bytes.subspan(first, count), first, &file);
  });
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

TensorParts::TensorParts(const at::Tensor& held) : shape_(held.sizes().vec()), held_(held) {}

TensorParts TensorParts::StreamedTo(at::Device device) const {
  TensorParts streamed = *this;
  streamed.device_ = device;
  return streamed;
}

TensorParts TensorParts::HeldOn(at::Device device) const {
  TensorParts result = StreamedTo(device);
  if (held_.defined() || parts_.empty()) return result;
  const uint64_t size = RowBytes(parts_[0]);
  if (!IsWorthHolding(shape_[0] * size, device)) return result;
  const at::Tensor all = at::empty(shape_, at::TensorOptions(device).dtype(TypeOf(parts_[0])));
  const int64_t run = CeilDiv(kBytesPerUpload, static_cast<int64_t>(size));
  for (int64_t first = 0; first < shape_[0]; first += run) {
    all.slice(0, first, first + run).copy_(result.Load(first, run));
  }
  result.held_ = all;
  return result;
}

bool TensorParts::IsSame(const TensorParts& other) const {
  if (parts_.empty() || other.parts_.empty()) return held_.is_same(other.held_);
  return parts_[0].path == other.parts_[0].path;
}

at::Tensor TensorParts::Load(int64_t first, int64_t count) const {
  std::vector<int64_t> rows(std::min(count, shape_[0] - first));
  std::iota(rows.begin(), rows.end(), first);
  return Gather(rows);
}

at::Tensor TensorParts::Gather(std::span<const int64_t> rows) const {
  // Beyond this many, an index is quicker than a list of views.
  constexpr size_t kFewRows = 32;
  if (held_.defined() && rows.size() > kFewRows) {
    const at::Tensor index = Staging({std::ssize(rows)}, at::kLong, held_.device());
    std::ranges::copy(rows, index.data_ptr<int64_t>());
    return held_.index_select(0, Upload(index, held_.device()));
  }
  if (held_.defined()) {
    std::vector<at::Tensor> views;
    views.reserve(rows.size());
    for (const int64_t row : rows) views.push_back(held_.narrow(0, row, 1));
    return at::cat(views);
  }
  std::vector<int64_t> shape = shape_;
  shape[0] = std::ssize(rows);
  at::Tensor tensor = Staging(shape, TypeOf(parts_[0]), device_.value_or(at::kCPU));
  if (!device_) {
    Read(rows, tensor);
    return tensor;
  }
  // One thread cannot feed a device.
  ReadInTasks(shape[0], RowBytes(parts_[0]), [&](int64_t first, int64_t count) {
    Read(rows.subspan(first, count), tensor.narrow(0, first, count));
  });
  return Upload(tensor, *device_);
}

void TensorParts::Read(std::span<const int64_t> rows, const at::Tensor& tensor) const {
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
}

TensorParts TensorParts::Flatten() const {
  std::vector<StoredTensor> parts = parts_;
  for (StoredTensor& part : parts) {
    std::vector<int64_t>& shape = part.type.shape;
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  if (parts.empty()) return TensorParts(held_.flatten(0, 1));
  TensorParts flat(std::move(parts));
  flat.device_ = device_;
  if (held_.defined()) flat.held_ = held_.flatten(0, 1);
  return flat;
}

void SaveTensors(const fs::path& path, const std::map<std::string, at::Tensor>& tensors) {
  std::map<std::string, TensorBytes> views;
  std::map<std::string, at::Tensor> on_host;
  for (const auto& [name, tensor] : tensors) {
    on_host[name] = tensor.cpu();
    views[name] = {Describe(tensor.scalar_type(), tensor.sizes()), Bytes(on_host[name])};
  }
  WriteSafetensors(path, views);
}

TensorFile::TensorFile(const fs::path& path, const std::string& name, at::ScalarType type,
                       const std::vector<int64_t>& shape)
    : writer_(path, {{name, Describe(type, shape)}}) {}

void TensorFile::WriteRows(int64_t first, const at::Tensor& values) const {
  const at::Tensor converted = ToHost(values.to(TypeOf(stored()))).contiguous();
  writer_.Write(writer_.index().begin()->first, Bytes(converted), first * RowBytes(stored()));
}

StoredTensor OpenTensorFile(const fs::path& path) {
  const TensorIndex index = ReadSafetensorsIndex(path);
  TORCH_CHECK(index.size() == 1, path.string(), " should hold one tensor");
  return index.begin()->second;
}

}  // namespace quarry
