#include "stages/formats/onnx/read_back.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "stages/formats/onnx/content.h"
#include "stages/formats/onnx/files.h"

namespace quarry::onnx_export {
namespace {

using ReadRows = std::function<void(int64_t first, int64_t count, std::span<std::byte> bytes)>;

// A tensor that `read` works out. It can be read in whole rows only.
StoredTensor Decoded(const TensorType& type, const fs::path& path, ReadRows read) {
  const uint64_t row = type.bytes() / type.shape.front();
  const auto read_bytes = [row, read = std::move(read)](uint64_t offset,
                                                        std::span<std::byte> bytes) {
    read(offset / row, bytes.size() / row, bytes);
  };
  return {.type = type, .path = path, .decoder = std::make_shared<TensorDecoder>(read_bytes)};
}

// `count` rows of a matrix, from `first` on and `step` apart.
StoredTensor SomeRows(const StoredTensor& all, int64_t first, int64_t count, int64_t step) {
  StoredTensor rows = all;
  rows.type.shape.front() = count;
  const uint64_t size = rows.type.bytes() / count;
  rows.offset += first * size;
  if (step == 1) return rows;
  return Decoded(rows.type, all.path, [=](int64_t from, int64_t some, std::span<std::byte> bytes) {
    const std::string run = File::Open(all.path).ReadString(rows.offset + from * step * size,
                                                            ((some - 1) * step + 1) * size);
    for (int64_t i = 0; i < some; ++i) std::memcpy(&bytes[i * size], &run[i * step * size], size);
  });
}

template <typename Element>
void ReadColumns(const StoredTensor& all, int64_t first, int64_t count,
                 std::span<std::byte> bytes) {
  const File file = File::Open(all.path);
  const int64_t rows = all.type.shape[0];
  auto* result = reinterpret_cast<Element*>(bytes.data());
  std::vector<Element> run(count);
  for (int64_t row = 0; row < rows; ++row) {
    ReadBytes(all, std::as_writable_bytes(std::span(run)),
              (row * all.type.shape[1] + first) * sizeof(Element), &file);
    for (int64_t i = 0; i < count; ++i) result[i * rows + row] = run[i];
  }
}

StoredTensor SomeColumns(const StoredTensor& all, int64_t first, int64_t count) {
  const auto read = all.type.dtype == "F32" ? ReadColumns<uint32_t> : ReadColumns<uint16_t>;
  return Decoded({all.type.dtype, {count, all.type.shape[0]}}, all.path,
                 [=](int64_t from, int64_t some, std::span<std::byte> bytes) {
                   read(all, first + from, some, bytes);
                 });
}

StoredTensor Mapped(const StoredTensor& vector, const std::function<float(float)>& map) {
  return Decoded({"F32", vector.type.shape}, vector.path,
                 [=](int64_t first, int64_t count, std::span<std::byte> bytes) {
                   std::ranges::transform(ReadFloats(SomeRows(vector, first, count, 1)),
                                          reinterpret_cast<float*>(bytes.data()), map);
                 });
}

// A quantized layer's tensors, each with one row for each output.
struct Packed {
  int bits = 0;
  std::map<Content::Kind, StoredTensor> parts;

  int64_t rows() const { return parts.at(Content::kCodes).type.shape[0]; }
  int64_t inputs() const { return parts.at(Content::kCodes).type.elements() / rows() * 8 / bits; }

  QuantizedLayer Read(int64_t first, int64_t count) const {
    const auto own = [&](Content::Kind kind) { return SomeRows(parts.at(kind), first, count, 1); };
    const int64_t groups = parts.at(Content::kScales).type.shape[1];
    const bool symmetric = !parts.contains(Content::kZeroPoints);
    QuantizedLayer layer{{bits, inputs() / groups, symmetric},
                         count,
                         inputs(),
                         ReadValues<uint32_t>(own(Content::kCodes)),
                         ReadFloats(own(Content::kScales))};
    layer.zeros.assign(count * groups, 1 << (bits - 1));
    if (symmetric) return layer;
    const std::vector<uint8_t> packed = ReadValues<uint8_t>(own(Content::kZeroPoints));
    for (int64_t i = 0; i < count * groups; ++i) {
      layer.zeros[i] = Field(&packed[i / groups * (packed.size() / count)], i % groups);
    }
    return layer;
  }

  StoredTensor Dequantized() const {
    const auto read = [*this](int64_t first, int64_t count, std::span<std::byte> bytes) {
      const QuantizedLayer layer = Read(first, count);
      const auto* codes = reinterpret_cast<const uint8_t*>(layer.codes.data());
      for (int64_t i = 0; i < count * layer.inputs; ++i) {
        const int64_t group = i / layer.grid.group_size;
        reinterpret_cast<float*>(bytes.data())[i] =
            layer.scales[group] * (Field(codes, i) - layer.zeros[group]);
      }
    };
    return Decoded({"F32", {rows(), inputs()}}, parts.at(Content::kCodes).path, read);
  }

  int Field(const uint8_t* bytes, int64_t i) const {
    return (bytes[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
  }
};

class OnnxModel final : public PackedModel {
 public:
  OnnxModel(const Files& files, const Architecture& a) : norm_offset_(a.norm_offset) {
    const onnx::ModelProto model = ReadModel(files.at(kModelFile));
    AddAll(model, files);
    if (files.contains(kMtpFile)) AddAll(ReadModel(files.at(kMtpFile)), files);
    const auto& nodes = model.graph().node();
    if (std::ranges::count(nodes, "GatherBlockQuantized", &onnx::NodeProto::op_type) > 0) {
      tensors_[a.embedding()] = layers_.at(a.head_layer).Dequantized();
    }
  }

  const TensorIndex& tensors() const override { return tensors_; }

  std::optional<QuantizedLayer> Unpack(const std::string& layer) const override {
    const auto found = layers_.find(layer);
    if (found == layers_.end()) return std::nullopt;
    return found->second.Read(0, found->second.rows());
  }

 private:
  void AddAll(const onnx::ModelProto& model, const Files& files) {
    // Only Quarry's graphs say what each weight is made of.
    if (model.producer_name() != kProducer) return;
    for (const onnx::TensorProto& tensor : model.graph().initializer()) {
      const Place place = PlaceOf(tensor);
      Add(ContentFromJson(tensor.doc_string()),
          {TypeOf(tensor), files.at(place.file), place.offset});
    }
  }

  void Add(const Content& content, StoredTensor all) {
    const bool in_turns = content.experts > 0;
    if (in_turns) all.type.shape.erase(all.type.shape.begin());
    for (int64_t expert = 0; expert < content.repeats(); ++expert) {
      int64_t first = expert * content.rows();
      for (const Layer& source : content.sources) {
        const std::string name = content.Name(source, expert);
        const StoredTensor rows =
            content.kind == Content::kColumns
                ? SomeColumns(all, first, source.outputs)
                : SomeRows(all, first, source.outputs, in_turns ? std::ssize(content.sources) : 1);
        first += in_turns ? 1 : source.outputs;
        if (content.is_quantized()) {
          layers_[name].bits = content.bits;
          layers_[name].parts[content.kind] = rows;
        } else {
          tensors_.try_emplace(name, Undo(content.kind, rows));
        }
      }
    }
  }

  StoredTensor Undo(Content::Kind kind, const StoredTensor& stored) const {
    if (kind == Content::kFactors)
      return Mapped(stored, [offset = norm_offset_](float x) { return x - offset; });
    if (kind == Content::kDecayRates) return Mapped(stored, [](float x) { return std::log(-x); });
    return stored;
  }

  float norm_offset_;
  TensorIndex tensors_;
  std::map<std::string, Packed> layers_;
};

}  // namespace

std::unique_ptr<PackedModel> ReadBack(const Files& files, const Architecture& architecture) {
  return std::make_unique<OnnxModel>(files, architecture);
}

}  // namespace quarry::onnx_export
