// How a checkpoint is recognized and read, whichever tool wrote it.

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "model/checkpoint.h"
#include "model/source_view.h"
#include "stages/formats/checkpoint/checkpoint_format.h"

namespace quarry {
namespace {

using nlohmann::json;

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

}  // namespace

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

}  // namespace quarry
