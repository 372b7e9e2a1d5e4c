#include "stages/formats/compressed_tensors/layout.h"

#include "quant/bit_stream.h"

namespace quarry {
namespace {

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

  std::optional<QuantizedLayer> Unpack(const TensorIndex& tensors,
                                       const std::string& name) const override {
    const auto find = [&](const char* suffix) {
      const auto found = tensors.find(name + ".weight" + suffix);
      return found == tensors.end() ? nullptr : &found->second;
    };
    const StoredTensor* scales = find("_scale");
    if (scales == nullptr) return std::nullopt;
    const bool fp8 = find("_packed") == nullptr;
    const StoredTensor& codes = tensors.at(name + (fp8 ? ".weight" : ".weight_packed"));
    QuantizedLayer layer{.outputs = codes.type.shape.at(0),
                         .codes = ReadValues<uint32_t>(codes),
                         .scales = ReadFloats(*scales)};
    Grid& grid = layer.grid;
    const int64_t width = codes.type.shape.at(1);
    if (const StoredTensor* shape = find("_shape")) {
      layer.inputs = ReadValues<int64_t>(*shape).at(1);
      grid.bits = static_cast<int>(width * 32 / layer.inputs);
    } else {
      layer.inputs = fp8 ? width : 2 * width;
      grid.bits = fp8 ? 8 : 4;
      grid.number = fp8 ? Number::kFp8 : Number::kMxfp4;
    }
    if (const StoredTensor* divisor = find("_global_scale")) {
      grid.number = Number::kNvfp4;
      grid.divisor = ReadFloats(*divisor).at(0);
      for (float& scale : layer.scales) scale /= grid.divisor;
    }
    grid.group_size = layer.inputs / scales->type.shape.at(1);
    layer.zeros.assign(layer.scales.size(), grid.is_float() ? 0 : 1 << (grid.bits - 1));
    if (const StoredTensor* zeros = find("_zero_point")) {
      grid.symmetric = false;
      const auto words = Transpose(ReadValues<uint32_t>(*zeros), zeros->type.shape.at(0));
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
