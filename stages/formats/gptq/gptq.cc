#include "stages/formats/gptq/gptq.h"

#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/formats/checkpoint/gptq_layout.h"
#include "stages/messages.h"

namespace quarry {
namespace {

using nlohmann::json;

json Describe(const Grid& grid) {
  return {{"bits", grid.bits}, {"group_size", grid.group_size}, {"sym", grid.symmetric}};
}

class Gptq final : public CheckpointFormat {
 public:
  std::string_view name() const override { return "gptq"; }
  uint32_t version() const override { return 1; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return WithGptqModel(folder);
  }

  std::string ChooseLayout(const Architecture& architecture, const LayerGrids& layers,
                           std::set<std::string>& notes) const override {
    RefuseFloats(layers);
    NoteRenamedExperts(architecture, notes);
    Refuse(
        layers, [](auto&, const Grid& grid) { return !grid.symmetric; }, "with 'symmetric: false'",
        "make it symmetric, or use format compressed_tensors");
    const Grid any = FromMessage(layers.begin()->second);
    const auto differs = [&](auto&, const Grid& grid) { return grid != any; };
    CheckForGptqModel(architecture, layers, !FindLayer(layers, differs).empty(), notes);
    if (!FindLayer(layers, [](auto&, const Grid& grid) { return grid.bits < 4; }).empty()) {
      notes.insert("vLLM does not load gptq below 4 bits");
    }
    return "";
  }

  const Layout& FindLayout(const std::string& layout) const override {
    static const GptqLayout kFirst(1, /*group_indices=*/true);
    static const GptqLayout kSecond(0, /*group_indices=*/true);
    return layout == "gptq_v2" ? kSecond : kFirst;
  }

 private:
  json Config(const Modules& modules, const std::string& /*layout*/) const override {
    json config = modules.Commonest(Describe);
    config.update({{"quant_method", "gptq"},
                   {"checkpoint_format", "gptq"},
                   {"desc_act", false},
                   {"lm_head", modules.packs_head()},
                   {"block_name_to_quantize", modules.BlockNames().front()}});
    // optimum reads this list, and GPTQModel the patterns.
    config["modules_in_block_to_quantize"].push_back(modules.Suffixes(/*packed=*/true));
    if (const json rules = modules.DynamicRules(Describe); !rules.empty())
      config["dynamic"] = rules;
    return config;
  }

  bool Owns(const json& config, std::set<std::string>& /*notes*/) const override {
    if (config.value("quant_method", "") != "gptq") return false;
    RequireVariant("gptq packing", LayoutOf(config), {"gptq", "gptq_v2"});
    return true;
  }

  std::string LayoutOf(const json& config) const override {
    return config.value("checkpoint_format", config.value("format", "gptq"));
  }
  std::string ConfigFile() const override { return "quantize_config.json"; }
};

}  // namespace

const Format& GptqFormat() {
  static const Gptq kFormat;
  return kFormat;
}

}  // namespace quarry
