#include "stages/formats/compressed_tensors/compressed_tensors.h"

#include <format>

#include "base/error.h"
#include "model/layers.h"
#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/formats/compressed_tensors/layout.h"
#include "stages/messages.h"

namespace quarry {
namespace {

using nlohmann::json;

// A config group, without its targets.
json Describe(const Grid& grid) {
  json weights = {{"num_bits", grid.bits},       {"type", grid.is_float() ? "float" : "int"},
                  {"symmetric", grid.symmetric}, {"dynamic", false},
                  {"strategy", "group"},         {"group_size", grid.group_size}};
  const char* format = "pack-quantized";
  if (grid.number == Number::kFp8) {
    format = "float-quantized";
    weights.update({{"strategy", "channel"}, {"group_size", nullptr}});
  } else if (grid.number == Number::kMxfp4) {
    format = "mxfp4-pack-quantized";
    weights["scale_dtype"] = "torch.uint8";
  } else if (grid.number == Number::kNvfp4) {
    format = "nvfp4-pack-quantized";
    weights.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
  }
  return {{"format", format}, {"weights", weights}, {"input_activations", nullptr}};
}

class CompressedTensors final : public CheckpointFormat {
 public:
  std::string_view name() const override { return "compressed_tensors"; }
  uint32_t version() const override { return 1; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return WithTransformers("compressed-tensors", folder);
  }

  // transformers decodes all experts by one scheme, and from their codes and scales alone.
  std::string ChooseLayout(const Architecture& a, const LayerGrids& layers,
                           std::set<std::string>& notes) const override {
    const auto is_misread = [](const std::string& layer, const Grid& grid) {
      return IsRouted(layer) && (!grid.symmetric || grid.number == Number::kNvfp4);
    };
    Refuse(layers, is_misread, "in NVFP4 or with 'symmetric: false', as it is an expert",
           "override '*.experts.*' with symmetric W4A16, or with MXFP4");
    std::optional<json> common;
    for (int64_t block = 0; block < std::ssize(a.has_experts); ++block) {
      if (!a.has_experts[block]) continue;
      const std::string layer = LayerSets(a, {block, Unit::kExpert})[0].layers[0].name;
      // transformers does not load the MTP block.
      if (!layers.contains(layer) && block == a.blocks) continue;
      const json own = layers.contains(layer) ? Describe(FromMessage(layers.at(layer))) : json();
      if (own.is_null() || own != common.value_or(own)) {
        throw InputError(
            "format compressed_tensors needs one scheme for the experts of all blocks, but {} {}; "
            "quantize all experts alike, or use format auto_round",
            layer, own.is_null() ? "stays in float" : "differs");
      }
      common = own;
    }
    if (common && common->at("format") == "float-quantized") {
      notes.insert("vLLM does not load experts with FP8 weights alone; it does load W8A16");
    }
    return "";
  }

  const Layout& FindLayout(const std::string& /*layout*/) const override {
    return CompressedLayout();
  }

 private:
  bool Owns(const nlohmann::json& config, std::set<std::string>& notes) const override {
    if (config.value("quant_method", "") != "compressed-tensors") return false;
    if (config.value("sparsity_config", json()).is_object()) {
      RequireVariant("sparse packing", config["sparsity_config"].value("format", "dense"),
                     {"dense"});
    }
    if (!config.value("kv_cache_scheme", json()).is_null())
      notes.insert("a folder also quantizes the KV cache, but only its weights are scored");
    for (const json& group : config.value("config_groups", json())) {
      const json& own = group.value("format", json()).is_null() ? config : group;
      RequireVariant("compressed-tensors packing", own.value("format", ""),
                     {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                      "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"});
      const int bits = group.value("/weights/num_bits"_json_pointer, 8);
      if (!std::ranges::contains(kCodeBits, bits))
        throw InputError("it has codes of {} bits, and Quarry reads 2, 3, 4 or 8 bits", bits);
      if (!group.value("input_activations", json()).is_null())
        notes.insert("a folder also quantizes activations, but only its weights are scored");
    }
    return true;
  }

  bool RenamesExperts() const override { return false; }

  json Config(const Modules& modules, const std::string& /*layout*/) const override {
    json config = {{"quant_method", "compressed-tensors"},
                   {"quantization_status", "compressed"},
                   {"ignore", json::array()}};
    for (const auto& [own, patterns] : modules.Patterns(Describe)) {
      const auto targets =
          Map(patterns, [](const std::string& pattern) { return "re:" + pattern; });
      if (own.is_null()) {
        config["ignore"] = targets;
        continue;
      }
      json& groups = config["config_groups"];
      json& group = groups[std::format("group_{}", groups.size())] = own;
      group["targets"] = targets;
      const bool alike = config.value("format", own["format"]) == own["format"];
      config["format"] = alike ? own["format"] : json("mixed-precision");
    }
    return config;
  }
};

}  // namespace

const Format& CompressedTensorsFormat() {
  static const CompressedTensors kFormat;
  return kFormat;
}

}  // namespace quarry
