#include "stages/formats/compressed_tensors/layout.h"

#include "base/error.h"
#include "quant/bit_stream.h"

namespace quarry {
namespace {

// Each row of `values`, which are `width` wide, `times` over, up to `rows` in all.
template <typename T>
std::vector<T> RepeatRows(const std::vector<T>& values, int64_t width, int64_t times,
                          int64_t rows) {
  if (std::ssize(values) != ((rows - 1) / times + 1) * width)
    throw InputError("a layer's zero points do not fit its scales");
  std::vector<T> all(rows * width);
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(&values[row / times * width], width, &all[row * width]);
  return all;
}

// Without scales and zeros.
QuantizedLayer ReadCodes(const TensorIndex& tensors, const std::string& name) {
  const bool packed = tensors.contains(name + ".weight_packed");
  const StoredTensor codes = FindTensor(tensors, name + (packed ? ".weight_packed" : ".weight"));
  const std::string& type = codes.type.dtype;
  if (codes.type.shape.size() != 2 || codes.type.bytes() / codes.type.shape[0] % 4 != 0)
    throw InputError("the codes of {} are not a matrix of whole words", name);
  QuantizedLayer layer{.grid = {.bits = 8},
                       .outputs = codes.type.shape[0],
                       .inputs = codes.type.shape[1],
                       .codes = ReadValues<uint32_t>(codes)};
  if (packed && type == "I32") {
    layer.inputs = ReadValues<int64_t>(FindTensor(tensors, name + ".weight_shape")).at(1);
    layer.grid.bits = PackedBits(name, codes.type.shape[1], layer.inputs);
  } else if (packed && type == "U8") {
    layer.inputs *= 2;
    layer.grid = {.bits = 4, .number = Number::kMxfp4};
  } else if (type == "F8_E4M3") {
    layer.grid.number = Number::kFp8;
  } else if (type == "I8") {
    for (uint32_t& word : layer.codes) word ^= 0x80808080;
  } else {
    throw InputError("{} has codes of type {}", name, type);
  }
  return layer;
}

// Codes are stored just as a QuantizedLayer holds them.
class Compressed final : public Layout {
 public:
  std::map<std::string, TensorType> Tensors(const Grid& grid, int64_t outputs,
                                            int64_t inputs) const override {
    const std::vector<int64_t> groups = {outputs, inputs / grid.group_size};
    const TensorType nibbles{"U8", {outputs, inputs / 2}};
    switch (grid.number) {
      case Number::kFp8:
        return {{"weight", {"F8_E4M3", {outputs, inputs}}}, {"weight_scale", {"F16", groups}}};
      case Number::kMxfp4:
        return {{"weight_packed", nibbles}, {"weight_scale", {"U8", groups}}};
      case Number::kNvfp4:
        return {{"weight_packed", nibbles},
                {"weight_scale", {"F8_E4M3", groups}},
                {"weight_global_scale", {"F32", {1}}}};
      case Number::kInteger:
        break;
    }
    std::map<std::string, TensorType> types = {
        {"weight_packed", {"I32", {outputs, inputs * grid.bits / 32}}},
        {"weight_scale", {"F16", groups}},
        {"weight_shape", {"I64", {2}}}};
    if (!grid.symmetric)
      types["weight_zero_point"] = {"I32", {outputs * grid.bits / 32, groups[1]}};
    return types;
  }

  void Pack(const QuantizedLayer& layer, const Emit& emit) const override {
    const Grid& grid = layer.grid;
    emit(grid.number == Number::kFp8 ? "weight" : "weight_packed", AsBytes(layer.codes));
    if (grid.number == Number::kMxfp4) {
      emit("weight_scale", AsBytes(Map(layer.scales, EncodeE8M0)));
    } else if (grid.number == Number::kNvfp4) {
      const auto encode = [&](float scale) { return kE4M3.Encode(scale * grid.divisor); };
      emit("weight_scale", AsBytes(Map(layer.scales, encode)));
      emit("weight_global_scale", AsBytes(std::vector{grid.divisor}));
    } else {
      emit("weight_scale", AsBytes(Map(layer.scales, EncodeHalf)));
    }
    if (grid.is_float()) return;
    emit("weight_shape", AsBytes(std::vector{layer.outputs, layer.inputs}));
    if (grid.symmetric) return;
    const std::vector<uint32_t> zeros = PackBits(Transpose(layer.zeros, layer.outputs), grid.bits);
    emit("weight_zero_point", AsBytes(Transpose(zeros, layer.groups())));
  }

  std::optional<QuantizedLayer> Unpack(const TensorIndex& tensors, const std::string& name,
                                       const Tiling& tiling) const override {
    const auto find = [&](const char* suffix) {
      const auto found = tensors.find(name + ".weight" + suffix);
      return found == tensors.end() ? nullptr : &found->second;
    };
    const StoredTensor* scales = find("_scale");
    if (scales == nullptr) return std::nullopt;
    QuantizedLayer layer = ReadCodes(tensors, name);
    Grid& grid = layer.grid;
    if (scales->type.shape.size() != 2 && scales->type.elements() != 1)
      throw InputError("the scales of {} could be for its rows or its columns", name);
    // Other tools share a scale among rows, or among all weights.
    const int64_t bands = scales->type.shape.size() == 2 ? scales->type.shape[0] : 1;
    const int64_t band = tiling.Size(layer.outputs, bands);
    grid.group_size = tiling.Size(layer.inputs, scales->type.elements() / bands);
    layer.scales = RepeatRows(ReadFloats(*scales), layer.groups(), band, layer.outputs);
    if (const StoredTensor* divisor = find("_global_scale")) {
      grid.number = Number::kNvfp4;
      grid.divisor = ReadFloats(*divisor).at(0);
      for (float& scale : layer.scales) scale /= grid.divisor;
    }
    layer.zeros.assign(layer.scales.size(), grid.is_float() ? 0 : 1 << (grid.bits - 1));
    const StoredTensor* zeros = find("_zero_point");
    if (zeros == nullptr || grid.is_float()) return layer;
    grid.symmetric = false;
    if (zeros->type.dtype == "I8") {
      const auto raise = [&](int8_t zero) -> uint8_t { return zero + (1 << (grid.bits - 1)); };
      layer.zeros =
          RepeatRows(Map(ReadValues<int8_t>(*zeros), raise), layer.groups(), band, layer.outputs);
    } else {
      const int64_t rows = FindWords(tensors, name + ".weight_zero_point").type.shape[0];
      const auto words = Transpose(ReadValues<uint32_t>(*zeros), rows);
      layer.zeros = Transpose(UnpackBits(words, grid.bits), layer.groups());
    }
    return layer;
  }
};

}  // namespace

const Layout& CompressedLayout() {
  static const Compressed kLayout;
  return kLayout;
}

}  // namespace quarry
