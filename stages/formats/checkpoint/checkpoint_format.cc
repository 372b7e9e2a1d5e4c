#include "stages/formats/checkpoint/checkpoint_format.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/text.h"
#include "hub/digest_memo.h"
#include "model/checkpoint.h"
#include "model/source_view.h"
#include "stages/formats/checkpoint/shards.h"
#include "stages/messages.h"
#include "stages/source_tensors.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kPackedFile = "packed.safetensors";

// From Mixtral's names for a router and experts to the usual ones, or back.
template <typename ByName>
ByName RenameExperts(const ByName& all, bool back) {
  ByName renamed;
  for (const auto& [stored, value] : all) {
    std::string name = stored + ".";
    for (auto [from, to] : {std::pair<std::string, std::string>(".block_sparse_moe.", ".mlp."),
                            {".w1.", ".gate_proj."},
                            {".w3.", ".up_proj."},
                            {".w2.", ".down_proj."}}) {
      if (back) std::swap(from, to);
      if (const size_t at = name.find(from); at != std::string::npos)
        name.replace(at, from.size(), to);
    }
    name.pop_back();
    renamed[name] = value;
  }
  return renamed;
}

// Other tools' activation order scatters each group over the inputs. Then every weight is given a
// scale of its own.
void Regroup(const std::vector<int32_t>& group_of, QuantizedLayer& layer) {
  const int64_t groups = layer.groups();
  if (std::ssize(group_of) != layer.inputs || std::ssize(layer.scales) != layer.outputs * groups ||
      layer.zeros.size() != layer.scales.size() || std::ranges::min(group_of) < 0 ||
      std::ranges::max(group_of) >= groups) {
    throw InputError("a layer's g_idx does not fit its scales");
  }
  bool in_order = true;
  for (int64_t i = 0; i < layer.inputs; ++i) in_order &= group_of[i] == i / layer.grid.group_size;
  if (in_order) return;
  const auto spread = [&](auto& values) {
    const auto shared = std::exchange(values, {});
    values.reserve(layer.outputs * layer.inputs);
    for (int64_t row = 0; row < layer.outputs; ++row) {
      for (const int32_t group : group_of) values.push_back(shared[row * groups + group]);
    }
  };
  spread(layer.scales);
  spread(layer.zeros);
  layer.grid.group_size = 1;
}

class PackedCheckpoint final : public PackedModel {
 public:
  PackedCheckpoint(const Files& files, const Layout& layout, const json& config,
                   const Architecture& architecture)
      : layout_(layout), tiling_(config.at("quantization_config")) {
    ModelFolder folder{
        .location = "the folder",
        .read_file = [&](const std::string& name) { return ReadFile(files.at(name)); },
        .read_header =
            [&](const std::string& name) { return ReadSafetensorsIndex(files.at(name)); }};
    for (const auto& [name, path] : files) folder.names.push_back(name);
    tensors_ = ViewSource(ReadTensorIndex(folder), architecture);
    if (architecture.experts.mixtral_names) tensors_ = RenameExperts(tensors_, /*back=*/true);
  }

  const TensorIndex& tensors() const override { return tensors_; }

  std::optional<QuantizedLayer> Unpack(const std::string& layer) const override {
    std::optional<QuantizedLayer> unpacked = layout_.Unpack(tensors_, layer, tiling_);
    for (const char* suffix : {".g_idx", ".weight_g_idx"}) {
      const auto groups = tensors_.find(layer + suffix);
      if (unpacked && groups != tensors_.end())
        Regroup(ReadValues<int32_t>(groups->second), *unpacked);
    }
    return unpacked;
  }

 private:
  const Layout& layout_;
  Tiling tiling_;
  TensorIndex tensors_;
};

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
  for (const proto::SourceFile& file : task.files()) {
    std::string content = ReadFile(CheckedPath(file));
    if (file.name() == "config.json") {
      json config = json::parse(content);
      config["quantization_config"] = quantization;
      Correct(modules, tensors, config);
      content = config.dump(2) + "\n";
    }
    WriteFile(job.Output(file.name()), content);
  }
  if (!ConfigFile().empty()) WriteFile(job.Output(ConfigFile()), quantization.dump(2) + "\n");
}

std::optional<FoundFolder> CheckpointFormat::Recognize(const ModelFolder& folder,
                                                       std::set<std::string>& notes) const {
  if (!folder.Has("config.json")) return std::nullopt;
  const json config = json::parse(folder.read_file("config.json"));
  if (!config.value("quantization_config", json()).is_object() ||
      !Owns(config["quantization_config"], notes))
    return std::nullopt;
  // compressed-tensors', GPTQModel's and auto-round's.
  const json& own = config["quantization_config"];
  for (const char* key : {"transform_config", "rotation", "rotation_config", "spinquant_config"}) {
    for (const json& section : {own, own.value("meta", json())}) {
      if (section.contains(key) && !section[key].empty())
        throw InputError("it has a {}, and Quarry applies no transforms", key);
    }
  }
  FoundFolder found{{"config.json"}};
  std::ranges::copy_if(folder.names, std::back_inserter(found.files), [](const std::string& name) {
    return !name.contains('/') &&
           (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json"));
  });
  return found;
}

std::unique_ptr<PackedModel> CheckpointFormat::Open(const Files& files,
                                                    const Architecture& architecture) const {
  const json config = json::parse(ReadFile(files.at("config.json")));
  return std::make_unique<PackedCheckpoint>(
      files, FindLayout(LayoutOf(config.at("quantization_config"))), config, architecture);
}

void CheckpointFormat::RequireVariant(std::string_view what, const std::string& found,
                                      const std::vector<std::string>& readable) {
  if (std::ranges::contains(readable, found)) return;
  throw InputError("it has {} '{}', and Quarry reads only {}", what, found, Join(readable));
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
