#include "stages/formats/awq/awq.h"

#include <array>

#include "base/text.h"
#include "quant/bit_stream.h"
#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/messages.h"

namespace quarry {
namespace {

using nlohmann::json;

// Where each of eight outputs lies in their word.
constexpr std::array kShifts = {0, 16, 4, 20, 8, 24, 12, 28};

// From [outputs, columns] to [columns, outputs / 8], and back.
std::vector<uint32_t> Interleave(const std::vector<uint8_t>& values, int64_t outputs) {
  const int64_t columns = std::ssize(values) / outputs;
  std::vector<uint32_t> words(values.size() / 8);
  for (int64_t row = 0; row < outputs; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      words[row / 8 * columns + i] |= uint32_t{values[row * columns + i]} << kShifts[row % 8];
    }
  }
  return Transpose(words, outputs / 8);
}

std::vector<uint8_t> Separate(const StoredTensor& stored) {
  const int64_t columns = stored.type.shape.at(0);
  const std::vector<uint32_t> words = Transpose(ReadValues<uint32_t>(stored), columns);
  std::vector<uint8_t> values(words.size() * 8);
  for (int64_t row = 0; row < std::ssize(values) / columns; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      values[row * columns + i] = (words[row / 8 * columns + i] >> kShifts[row % 8]) & 15;
    }
  }
  return values;
}

class GemmLayout final : public Layout {
 public:
  std::map<std::string, TensorType> Tensors(const Grid& grid, int64_t outputs,
                                            int64_t inputs) const override {
    const int64_t groups = inputs / grid.group_size;
    return {{"qweight", {"I32", {inputs, outputs / 8}}},
            {"qzeros", {"I32", {groups, outputs / 8}}},
            {"scales", {"F16", {groups, outputs}}}};
  }

  void Pack(const QuantizedLayer& layer, const Emit& emit) const override {
    emit("qweight", AsBytes(Interleave(UnpackBits(layer.codes, 4), layer.outputs)));
    emit("qzeros", AsBytes(Interleave(layer.zeros, layer.outputs)));
    emit("scales", AsBytes(Transpose(Map(layer.scales, EncodeHalf), layer.outputs)));
  }

  std::optional<QuantizedLayer> Unpack(const TensorIndex& tensors, const std::string& layer,
                                       const Tiling& tiling) const override {
    if (!tensors.contains(layer + ".qweight")) return std::nullopt;
    const StoredTensor codes = FindWords(tensors, layer + ".qweight");
    const StoredTensor scales = FindTensor(tensors, layer + ".scales");
    const int64_t inputs = codes.type.shape.at(0);
    const int64_t groups = scales.type.shape.at(0);
    return QuantizedLayer{{4, tiling.Size(inputs, groups), false},
                          scales.type.shape.at(1),
                          inputs,
                          PackBits(Separate(codes), 4),
                          Transpose(ReadFloats(scales), groups),
                          Separate(FindWords(tensors, layer + ".qzeros"))};
  }
};

class Awq final : public CheckpointFormat {
 public:
  std::string_view name() const override { return "awq"; }
  uint32_t version() const override { return 1; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return WithGptqModel(folder);
  }

  std::string ChooseLayout(const Architecture& architecture, const LayerGrids& layers,
                           std::set<std::string>& notes) const override {
    RefuseFloats(layers);
    NoteRenamedExperts(architecture, notes);
    Refuse(
        layers, [](auto&, const Grid& grid) { return grid.bits != 4; }, "at other than 4 bits",
        "give this output 'quantize: {scheme: W4A16, overrides: []}', or use format gptq");
    const int64_t group =
        layers.at(FindLayer(layers, [](auto&, auto&) { return true; })).group_size();
    Refuse(
        layers, [&](auto&, const Grid& grid) { return grid.group_size != group; },
        "with a group size of its own", "give all layers one, or use format gptq");
    CheckForGptqModel(architecture, layers, /*mixed=*/false, notes);
    return "";
  }

  const Layout& FindLayout(const std::string& /*layout*/) const override {
    static const GemmLayout kLayout;
    return kLayout;
  }

 private:
  // auto-round packs asymmetric 4 bits this way too.
  bool Owns(const nlohmann::json& config, std::set<std::string>& /*notes*/) const override {
    if (config.value("packing_format", "") == kAutoRoundAwqLayout) return true;
    if (config.value("quant_method", "") != "awq") return false;
    RequireVariant("awq packing", Lower(config.value("version", config.value("format", "gemm"))),
                   {"gemm"});
    RequireVariant("awq bits", config.value("bits", json(4)).dump(), {"4"});
    return true;
  }

  json Config(const Modules& modules, const std::string& /*layout*/) const override {
    const auto describe = [](const Grid& grid) { return json{{"group_size", grid.group_size}}; };
    std::set<std::string> floats;
    for (const std::string& name : modules.Suffixes(/*packed=*/false)) {
      // vLLM looks for these anywhere in a name, and would find the first block's in the MTP block.
      floats.insert(name.starts_with("layers.") ? "model." + name : name);
    }
    for (const std::string& tower : modules.towers()) floats.insert({tower, "model." + tower});
    json config = modules.Commonest(describe);
    // Symmetric layers store their zeros too, and vLLM's fast kernels want to be told so.
    config.update({{"quant_method", "awq"},
                   {"version", "gemm"},
                   {"bits", 4},
                   {"zero_point", true},
                   {"lm_head", modules.packs_head()},
                   {"modules_to_not_convert", floats}});
    // For GPTQModel.
    if (const json rules = modules.DynamicRules(describe); !rules.empty())
      config["dynamic"] = rules;
    return config;
  }
};

}  // namespace

const Format& AwqFormat() {
  static const Awq kFormat;
  return kFormat;
}

}  // namespace quarry
