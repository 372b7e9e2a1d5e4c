#include "stages/formats/auto_round/auto_round.h"

#include "base/text.h"
#include "stages/formats/awq/awq.h"
#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/formats/checkpoint/gptq_layout.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kSymmetricLayout = "auto_round:auto_gptq";
// Stores zero points as they are, because an asymmetric zero of 0 has no form "less one".
constexpr const char* kGeneralLayout = "auto_round";
constexpr const char* kOlderGeneralLayout = "auto_round:gptqmodel";

json Describe(const Grid& grid) {
  return {{"bits", grid.bits},
          {"group_size", grid.group_size},
          {"sym", grid.symmetric},
          {"data_type", "int"}};
}

class AutoRound final : public CheckpointFormat {
 public:
  std::string_view name() const override { return "auto_round"; }
  uint32_t version() const override { return 2; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return WithTransformers("auto-round", folder);
  }

  std::string ChooseLayout(const Architecture& architecture, const LayerGrids& layers,
                           std::set<std::string>& notes) const override {
    RefuseFloats(layers);
    NoteRenamedExperts(architecture, notes);
    if (FindLayer(layers, [](auto&, const Grid& grid) { return !grid.symmetric; }).empty()) {
      return kSymmetricLayout;
    }
    notes.insert(
        "asymmetric auto_round loads in transformers but not in vLLM; formats awq and "
        "compressed_tensors load in both");
    return kGeneralLayout;
  }

  const Layout& FindLayout(const std::string& layout) const override {
    static const GptqLayout kSymmetric(1, /*group_indices=*/false);
    static const GptqLayout kGeneral(0, /*group_indices=*/false);
    return layout == kSymmetricLayout ? kSymmetric : kGeneral;
  }

 private:
  // The commonest grid at the top, and every other layer by a pattern.
  json Config(const Modules& modules, const std::string& layout) const override {
    json config = modules.Commonest(Describe);
    config["quant_method"] = "auto-round";
    config["packing_format"] = layout;
    config["block_name_to_quantize"] = Join(modules.BlockNames(), ",");
    for (const auto& [pattern, own] : modules.Exceptions(Describe)) {
      config["extra_config"][pattern] =
          own.is_null() ? json{{"bits", 16}, {"data_type", "fp"}} : own;
    }
    return config;
  }

  bool Owns(const json& config, std::set<std::string>& /*notes*/) const override {
    const std::string layout = config.value("packing_format", "");
    // The format awq reads that one.
    if (config.value("quant_method", "") != "auto-round" || layout == kAutoRoundAwqLayout)
      return false;
    RequireVariant("auto-round data type", config.value("data_type", "int"), {"int"});
    RequireVariant("auto-round packing", layout,
                   {kSymmetricLayout, kGeneralLayout, kOlderGeneralLayout, kAutoRoundAwqLayout});
    return true;
  }

  std::string LayoutOf(const json& config) const override { return config.at("packing_format"); }
  std::string ConfigFile() const override { return "quantization_config.json"; }
};

}  // namespace

const Format& AutoRoundFormat() {
  static const AutoRound kFormat;
  return kFormat;
}

}  // namespace quarry
