#include "stages/formats/checkpoint/checkpoint_format.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "stages/formats/checkpoint/shards.h"
#include "stages/messages.h"
#include "stages/source_tensors.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kPackedFile = "packed.safetensors";

// Makes the source's config.json true of the output.
void Correct(const Modules& modules, const TensorIndex& tensors, json& config) {
  const bool has_mtp = tensors.lower_bound("mtp.") != tensors.lower_bound("mtp/");
  const auto correct = [&](json& section) {
    if (modules.packs_head()) section["tie_word_embeddings"] = false;
    if (!has_mtp && section.contains("mtp_num_hidden_layers")) section["mtp_num_hidden_layers"] = 0;
  };
  correct(config);
  if (config.value("text_config", json()).is_object()) correct(config["text_config"]);
  // The code that it names is not carried over.
  if (config.value("auto_map", json()).contains("AutoModelForCausalLM")) config.erase("auto_map");
}

}  // namespace

std::string CheckpointFormat::WithTransformers(std::string_view package,
                                               const std::string& folder) {
  return std::format(R"(With `transformers` and `{}` installed:

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("{}")
```
)",
                     package, folder);
}

std::string CheckpointFormat::WithGptqModel(const std::string& folder) {
  return std::format(R"(With `gptqmodel` installed:

```python
from gptqmodel import GPTQModel

model = GPTQModel.load("{}")  # With backend="torch" for mixed bits on a CPU.
```
)",
                     folder);
}

const CheckpointFormat& FindCheckpointFormat(std::string_view name) {
  return dynamic_cast<const CheckpointFormat&>(FindFormat(name));
}

void CheckpointFormat::Pack(const proto::PackTask& task, const TensorIndex& quantized,
                            JobContext& job) const {
  const Layout& layout = FindLayout(task.layout());
  std::map<std::string, TensorType> types;
  for (const auto& [name, message] : task.layers()) {
    const Grid grid = FromMessage(message);
    const std::vector<int64_t>& groups = quantized.at(name + ".scales").type.shape;
    for (const auto& [suffix, type] :
         layout.Tensors(grid, groups[0], groups[1] * grid.group_size)) {
      types[std::format("{}.{}", name, suffix)] = type;
    }
  }
  const SafetensorsWriter writer(job.Output(kPackedFile), types);
  for (const std::string& name : QuantizedNames(quantized)) {
    layout.Pack(ReadQuantizedLayer(quantized, name), [&](const std::string& suffix, auto bytes) {
      writer.Write(std::format("{}.{}", name, suffix), bytes);
    });
  }
}

void CheckpointFormat::Assemble(const proto::AssembleTask& task, JobContext& job) const {
  TensorIndex tensors = LocateTensors(task.source());
  for (const auto& [name, grid] : task.layers()) tensors.erase(name + ".weight");
  Architecture architecture = ArchitectureFromJson(task.source().architecture());
  const bool renames = RenamesExperts() && std::exchange(architecture.experts.mixtral_names, false);
  const Modules modules(architecture,
                        renames ? RenameExperts(task.layers(), /*back=*/false) : task.layers(),
                        tensors);
  for (const auto& [name, files] : job.inputs()) {
    tensors.merge(ReadSafetensorsIndex(job.Input(name, kPackedFile)));
  }
  if (renames) tensors = RenameExperts(tensors, /*back=*/false);
  WriteShards(tensors, kShardBytes, [&](const std::string& name) {
    // Each shard shows that the job is getting on.
    job.ReportProgress(0, std::nullopt);
    return job.Output(name);
  });

  const json quantization = Config(modules, task.layout());
  for (auto& [name, content] : ReadSideFiles(task.files())) {
    if (name == "config.json") {
      json config = json::parse(content);
      config["quantization_config"] = quantization;
      Correct(modules, tensors, config);
      content = config.dump(2) + "\n";
    }
    WriteFile(job.Output(name), content);
  }
  if (!ConfigFile().empty()) WriteFile(job.Output(ConfigFile()), quantization.dump(2) + "\n");
}

std::string CheckpointFormat::FindLayer(const LayerGrids& layers, const LayerTest& test) {
  std::string first;
  for (const auto& [name, grid] : layers) {
    if ((first.empty() || name < first) && test(name, FromMessage(grid))) first = name;
  }
  return first;
}

void CheckpointFormat::Refuse(const LayerGrids& layers, const LayerTest& test,
                              std::string_view what, std::string_view advice) const {
  if (const std::string layer = FindLayer(layers, test); !layer.empty()) {
    throw InputError("format {} cannot hold {} {}; {}", name(), layer, what, advice);
  }
}

void CheckpointFormat::RefuseFloats(const LayerGrids& layers) const {
  Refuse(
      layers, [](auto&, const Grid& grid) { return grid.is_float(); }, "in FP8, MXFP4 or NVFP4",
      "use format compressed_tensors, or scheme W4A16");
}

void CheckpointFormat::NoteRenamedExperts(const Architecture& architecture,
                                          std::set<std::string>& notes) const {
  if (!architecture.experts.mixtral_names) return;
  notes.insert(
      std::format("{} gives Mixtral's experts the names that its own loader needs; for vLLM, use "
                  "format compressed_tensors",
                  name()));
}

void CheckpointFormat::CheckForGptqModel(const Architecture& architecture, const LayerGrids& layers,
                                         bool mixed, std::set<std::string>& notes) const {
  const auto is_dense = [&](const std::string& layer, const Grid&) {
    return architecture.experts.count > 0 && layer.ends_with(".mlp.down_proj");
  };
  Refuse(layers, is_dense, "in a model whose other blocks have experts",
         "skip that block's MLP, or use format auto_round");
  const bool routed =
      !FindLayer(layers, [](auto& layer, auto&) { return IsRouted(layer); }).empty();
  if (!mixed && !routed && !layers.contains(architecture.head_layer)) return;
  if (architecture.prefix.starts_with("language_model.")) {
    throw InputError(
        "no loader takes this model as {} with mixed schemes or a quantized head; leave those out, "
        "or use format auto_round",
        name());
  }
  notes.insert(
      std::format("{} with experts, mixed schemes or a quantized head loads with GPTQModel.load or "
                  "in vLLM, but not with transformers' from_pretrained; format auto_round does",
                  name()));
}

}  // namespace quarry
