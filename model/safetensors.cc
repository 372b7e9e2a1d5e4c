#include "model/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_depth.h"
#include "model/minifloat.h"

namespace quarry {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr uint64_t kLengthBytes = 8;

uint64_t ElementBytes(const std::string& dtype) {
  static const std::map<std::string, uint64_t> kBytes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"I16", 2},  {"U16", 2}, {"F16", 2}, {"BF16", 2},    {"I32", 4},     {"U32", 4},
      {"F32", 4},  {"I64", 8}, {"U64", 8}, {"F64", 8}};
  const auto found = kBytes.find(dtype);
  if (found == kBytes.end()) throw std::invalid_argument("unknown tensor type " + dtype);
  return found->second;
}

// Offsets count from the start of the data.
TensorIndex ParseHeader(const fs::path& path, const std::string& text) {
  RequireShallowJson(text, path.string());
  const json header = json::parse(text);
  TensorIndex index;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") continue;
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    const TensorType type{entry.at("dtype"), entry.at("shape")};
    if (end < begin || end - begin != type.bytes()) {
      throw std::invalid_argument(name + " has a size that does not fit its shape");
    }
    index[name] = {type, path, begin};
  }
  return index;
}

template <typename Bits, typename Decode>
std::vector<float> Decoded(const StoredTensor& tensor, const Decode& decode) {
  std::vector<float> values(tensor.type.elements());
  std::ranges::transform(ReadValues<Bits>(tensor), values.begin(), decode);
  return values;
}

}  // namespace

int64_t TensorType::elements() const { return static_cast<int64_t>(bytes() / ElementBytes(dtype)); }

uint64_t TensorType::bytes() const {
  uint64_t bytes = ElementBytes(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      throw std::invalid_argument("impossible tensor shape");
    }
  }
  return bytes;
}

void RequireShape(const std::string& name, const StoredTensor& tensor,
                  const std::vector<int64_t>& shape) {
  if (tensor.type.shape == shape) return;
  throw InputError("{} has shape {}, but config.json implies {}; use the weights' own config", name,
                   json(tensor.type.shape).dump(), json(shape).dump());
}

void ReadBytes(const StoredTensor& tensor, std::span<std::byte> bytes, uint64_t offset,
               const File* file) {
  if (offset + bytes.size() > tensor.type.bytes()) throw std::out_of_range("read past a tensor");
  if (tensor.decoder) {
    tensor.decoder->read(tensor.offset + offset, bytes);
  } else if (file != nullptr) {
    file->Read(tensor.offset + offset, bytes);
  } else {
    File::Open(tensor.path).Read(tensor.offset + offset, bytes);
  }
}

std::vector<float> ReadFloats(const StoredTensor& tensor) {
  const std::string& type = tensor.type.dtype;
  if (type == "F32") return ReadValues<float>(tensor);
  if (type == "F16") return Decoded<uint16_t>(tensor, DecodeHalf);
  if (type == "BF16") return Decoded<uint16_t>(tensor, DecodeBfloat);
  if (type == "U8" || type == "F8_E8M0") return Decoded<uint8_t>(tensor, DecodeE8M0);
  if (type != "F8_E4M3") throw InputError("{} has scales of type {}", tensor.path.string(), type);
  return Decoded<uint8_t>(tensor, [](uint8_t code) { return kE4M3.Decode(code); });
}

TensorIndex ReadSafetensorsIndex(const fs::path& path) {
  const File file = File::Open(path);
  return ReadSafetensorsIndex(path, file.size(), [&](uint64_t offset, uint64_t count) {
    return file.ReadString(offset, count);
  });
}

TensorIndex ReadSafetensorsIndex(const fs::path& path, uint64_t size,
                                 const std::function<std::string(uint64_t, uint64_t)>& read) {
  const auto fault = [&](std::string_view what) {
    return InputError("{} {}; download or copy it again", path.string(), what);
  };
  const auto need = [&](uint64_t bytes) {
    if (size < bytes) throw fault(std::format("is cut short, at {} of {} bytes", size, bytes));
  };
  need(kLengthBytes);
  const std::string start = read(0, kLengthBytes);
  if (start == "version ") throw fault("is a Git LFS pointer, not the weights");
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes)
    throw fault("is not a safetensors file, or has a header of over 100 MB");
  need(kLengthBytes + length);

  const std::string header = read(kLengthBytes, length);
  TensorIndex index;
  try {
    index = ParseHeader(path, header);
  } catch (const std::exception& error) {
    throw fault(std::format("has a damaged header ({})", error.what()));
  }

  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  for (auto& [name, tensor] : index) {
    ranges.emplace_back(tensor.offset, tensor.type.bytes());
    tensor.offset += kLengthBytes + length;
  }
  std::ranges::sort(ranges);
  uint64_t end = 0;
  for (const auto& [offset, bytes] : ranges) {
    if (offset != end) throw fault("has tensors that overlap or leave gaps");
    end += bytes;
  }
  need(end);
  need(kLengthBytes + length + end);
  if (size > kLengthBytes + length + end) throw fault("has bytes after its last tensor");
  return index;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path,
                                     const std::map<std::string, TensorType>& tensors)
    : file_(File::Create(path)) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t end = 0;
  // Widest first, so that every tensor is aligned.
  for (const uint64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, type] : tensors) {
      if (ElementBytes(type.dtype) != width) continue;
      index_[name] = {type, path, end};
      header[name] = {{"dtype", type.dtype},
                      {"shape", type.shape},
                      {"data_offsets", {end, end + type.bytes()}}};
      end += type.bytes();
    }
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  file_.Write(0, std::as_bytes(std::span(&length, 1)));
  file_.Write(kLengthBytes, std::as_bytes(std::span(text)));
  for (auto& [name, tensor] : index_) tensor.offset += kLengthBytes + length;
}

void SafetensorsWriter::Write(const std::string& name, std::span<const std::byte> bytes,
                              uint64_t offset) const {
  const StoredTensor& tensor = index_.at(name);
  if (offset + bytes.size() > tensor.type.bytes()) throw std::out_of_range("write past " + name);
  file_.Write(tensor.offset + offset, bytes);
}

void WriteSafetensors(const fs::path& path, const std::map<std::string, TensorBytes>& tensors) {
  std::map<std::string, TensorType> types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type;
  const SafetensorsWriter writer(path, types);
  for (const auto& [name, tensor] : tensors) writer.Write(name, tensor.bytes);
}

}  // namespace quarry
