#include "stages/formats/auto_round/auto_round.h"

#include <algorithm>
#include <list>
#include <nlohmann/json.hpp>

#include "hub/digest_memo.h"
#include "model/checkpoint.h"
#include "stages/formats/gptq_layout.h"
#include "stages/formats/shards.h"
#include "stages/source_tensors.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kPackedFile = "packed.safetensors";
constexpr std::string_view kSymmetricLayout = "auto_round:auto_gptq";
// Stores zero points as they are, because an asymmetric zero of 0 has no form "less one".
constexpr std::string_view kGeneralLayout = "auto_round";

int ZeroOffset(std::string_view layout) { return layout == kSymmetricLayout ? 1 : 0; }

json Describe(const proto::Grid& grid) {
  return {{"bits", grid.bits()},
          {"group_size", grid.group_size()},
          {"sym", grid.symmetric()},
          {"data_type", "int"}};
}

// The commonest grid at the top, and every other layer by its exact name.
json QuantizationConfig(const proto::AssembleTask& task) {
  std::map<json, int> counts;
  for (const auto& [name, grid] : task.layers()) ++counts[Describe(grid)];
  const json common = std::ranges::max_element(counts, {}, [](auto& c) { return c.second; })->first;

  const Architecture architecture = ArchitectureFromJson(task.architecture());
  const std::string& prefix = architecture.block_prefix;
  json config = common;
  config["quant_method"] = "auto-round";
  config["packing_format"] = task.layout();
  config["block_name_to_quantize"] = prefix.substr(0, prefix.size() - 1);
  for (int64_t block = 0; block < architecture.blocks; ++block) {
    for (const LayerSet& set : LayerSets(architecture, block)) {
      for (const Layer& layer : set.layers) {
        const auto grid = task.layers().find(layer.name);
        const json own = grid == task.layers().end() ? json{{"bits", 16}, {"data_type", "fp"}}
                                                     : Describe(grid->second);
        if (own != common) config["extra_config"][layer.name] = own;
      }
    }
  }
  return config;
}

class AutoRoundModel final : public PackedModel {
 public:
  explicit AutoRoundModel(const Files& files)
      : config_(json::parse(ReadFile(files.at("config.json"))).at("quantization_config")) {
    ModelFolder folder{
        .location = "the output",
        .read_file = [&](const std::string& name) { return ReadFile(files.at(name)); },
        .read_header =
            [&](const std::string& name) { return ReadSafetensorsIndex(files.at(name)); }};
    for (const auto& [name, path] : files) folder.names.push_back(name);
    tensors_ = ReadTensorIndex(folder);
  }

  const TensorIndex& tensors() const override { return tensors_; }

  std::optional<QuantizedLayer> Unpack(const std::string& layer) const override {
    json settings = config_;
    settings.update(config_.value("extra_config", json::object()).value(layer, json::object()));
    const int bits = settings.at("bits");
    if (bits == 16) return std::nullopt;

    const StoredTensor& qweight = tensors_.at(layer + ".qweight");
    const int64_t inputs = qweight.type.shape.at(0) * 32 / bits;
    const GptqShape shape{qweight.type.shape.at(1), inputs,
                          inputs / settings.at("group_size").get<int64_t>(), bits,
                          ZeroOffset(settings.at("packing_format").get<std::string>())};
    for (const auto& [suffix, type] : shape.Tensors()) {
      if (tensors_.at(std::format("{}.{}", layer, suffix)).type != type) {
        throw std::runtime_error(std::format("{}.{} does not fit its config", layer, suffix));
      }
    }
    return UnpackGptq(
        {ReadValues<uint32_t>(qweight), ReadValues<uint32_t>(tensors_.at(layer + ".qzeros")),
         ReadValues<uint16_t>(tensors_.at(layer + ".scales"))},
        shape);
  }

 private:
  json config_;
  TensorIndex tensors_;
};

class AutoRound final : public Format {
 public:
  std::string_view name() const override { return "auto_round"; }
  uint32_t version() const override { return 1; }

  std::string ChooseLayout(const LayerGrids& layers) const override {
    const bool symmetric =
        std::ranges::all_of(layers, [](const auto& layer) { return layer.second.symmetric(); });
    return std::string(symmetric ? kSymmetricLayout : kGeneralLayout);
  }

  uint64_t PackedBytes(int64_t outputs, int64_t inputs, const proto::Grid& grid) const override {
    const GptqShape shape{outputs, inputs, inputs / grid.group_size(),
                          static_cast<int>(grid.bits())};
    uint64_t bytes = 0;
    for (const auto& [suffix, type] : shape.Tensors()) bytes += type.bytes();
    return bytes;
  }

  void Pack(const proto::PackTask& task, const QuantizedLayers& layers,
            JobContext& job) const override {
    std::list<GptqLayer> packed;
    std::map<std::string, TensorBytes> tensors;
    for (const auto& [name, layer] : layers) {
      const GptqShape shape{layer.outputs, layer.inputs, layer.groups(),
                            static_cast<int>(task.layers().at(name).bits()),
                            ZeroOffset(task.layout())};
      const GptqLayer& own = packed.emplace_back(PackGptq(layer, shape));
      const auto types = shape.Tensors();
      tensors[name + ".qweight"] = {types.at("qweight"), std::as_bytes(std::span(own.qweight))};
      tensors[name + ".qzeros"] = {types.at("qzeros"), std::as_bytes(std::span(own.qzeros))};
      tensors[name + ".scales"] = {types.at("scales"), std::as_bytes(std::span(own.scales))};
    }
    WriteSafetensors(job.Output(kPackedFile), tensors);
  }

  void Assemble(const proto::AssembleTask& task, JobContext& job) const override {
    TensorIndex tensors = LocateTensors(task.kept());
    for (const auto& [name, files] : job.inputs()) {
      tensors.merge(ReadSafetensorsIndex(files.at(kPackedFile)));
    }
    WriteShards(tensors, kShardBytes, [&](const std::string& name) { return job.Output(name); });

    const json quantization = QuantizationConfig(task);
    for (const proto::SourceFile& file : task.files()) {
      std::string content = ReadFile(CheckedPath(file));
      if (file.name() == "config.json") {
        json config = json::parse(content);
        config["quantization_config"] = quantization;
        content = config.dump(2) + "\n";
      }
      WriteFile(job.Output(file.name()), content);
    }
    WriteFile(job.Output("quantization_config.json"), quantization.dump(2) + "\n");
  }

  std::unique_ptr<PackedModel> Open(const Files& files) const override {
    return std::make_unique<AutoRoundModel>(files);
  }
};

}  // namespace

const Format& AutoRoundFormat() {
  static const AutoRound kFormat;
  return kFormat;
}

}  // namespace quarry
