#include "model/checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "model/layers.h"
#include "model/source_view.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::map<std::string, std::string> ReadWeightMap(const ModelFolder& folder) {
  try {
    return json::parse(folder.read_file(kIndexFile)).at("weight_map");
  } catch (const json::exception& error) {
    throw InputError("{} in {} is damaged ({}); download or copy it again", kIndexFile,
                     folder.location, error.what());
  }
}

void CheckTensors(const Architecture& architecture, const TensorIndex& tensors) {
  const TensorShapes shapes = ModelTensors(architecture);
  std::vector<std::string> missing;
  for (const auto& [name, shape] : shapes) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      missing.push_back(name);
      continue;
    }
    RequireShape(name, found->second, shape);
    const TensorType& type = found->second.type;
    if (type.dtype != "BF16" && type.dtype != "F16" && type.dtype != "F32") {
      throw InputError(
          "{} has type {}; use a checkpoint in BF16, F16, F32, or FP8 with 'weight_scale_inv'",
          name, type.dtype);
    }
  }
  if (!missing.empty()) {
    throw InputError(
        "the checkpoint lacks {} tensors that config.json implies, among them {}; download or "
        "copy the whole model again",
        missing.size(), Join(std::span(missing).first(std::min<size_t>(missing.size(), 3))));
  }
  for (int64_t block = 0; block < std::ssize(architecture.mixing); ++block) {
    const std::string prefix = BlockPrefix(architecture, block);
    for (auto it = tensors.lower_bound(prefix);
         it != tensors.end() && it->first.starts_with(prefix); ++it) {
      if (shapes.contains(it->first) || it->first.ends_with("rotary_emb.inv_freq")) continue;
      throw InputError(
          "the checkpoint has {}, for which config.json has no use, so the model would be misread; "
          "use the weights' own config",
          it->first);
    }
  }
}

// Fills in what the config leaves open.
void FitToTensors(const TensorIndex& tensors, ModelConfig& config) {
  Architecture& a = config.architecture;
  for (const std::string prefix : {"model.language_model.", "language_model.model."}) {
    if (tensors.contains(prefix + "embed_tokens.weight")) a.prefix = prefix;
  }
  if (a.prefix.starts_with("language_model.")) a.head_layer = "language_model.lm_head";
  // Like transformers, use a stored head even where the config says that it is tied.
  if (tensors.contains(a.head_layer + ".weight")) a.tied = false;
  if (config.may_have_mtp && tensors.contains(kMtpJoin)) {
    a.mixing.push_back(Mixing::kFull);
    a.has_experts.push_back(a.experts.count > 0);
  }
}

}  // namespace

bool ModelFolder::Has(const std::string& name) const {
  return std::ranges::binary_search(names, name);
}

TensorIndex ReadTensorIndex(const ModelFolder& folder) {
  if (folder.Has(kSingleFile)) return folder.read_header(kSingleFile);
  if (!folder.Has(kIndexFile)) {
    throw InputError("{} has neither {} nor {}; use a model in safetensors files", folder.location,
                     kSingleFile, kIndexFile);
  }
  std::map<std::string, TensorIndex> shards;
  for (const auto& [name, shard] : ReadWeightMap(folder)) {
    if (!folder.Has(shard)) {
      throw InputError("shard {} is missing from {}; download or copy it again", shard,
                       folder.location);
    }
    if (!shards.contains(shard)) shards[shard] = folder.read_header(shard);
    if (!shards[shard].contains(name)) {
      throw InputError("shard {} lacks {}, which {} places there; download or copy both again",
                       shard, name, kIndexFile);
    }
  }
  TensorIndex tensors;
  for (auto& [shard, own] : shards) {
    tensors.merge(own);
    if (own.empty()) continue;
    throw InputError("{} is in both {} and {}; download or copy the model again",
                     own.begin()->first, shard,
                     tensors.at(own.begin()->first).path.filename().string());
  }
  return tensors;
}

Checkpoint OpenCheckpoint(const ModelFolder& folder) {
  if (!folder.Has("config.json")) {
    throw InputError("{} has no config.json; set 'model' to the model's own folder or Hub id",
                     folder.location);
  }
  Checkpoint checkpoint{ParseConfig(folder.read_file("config.json")), ReadTensorIndex(folder),
                        folder};
  FitToTensors(checkpoint.tensors, checkpoint.config);
  checkpoint.tensors = ViewSource(std::move(checkpoint.tensors), checkpoint.config.architecture);
  CheckTensors(checkpoint.config.architecture, checkpoint.tensors);
  return checkpoint;
}

bool IsSideFile(const std::string& name) {
  // By name, not by type: a working folder may hold notes, data or keys that must not travel.
  constexpr std::array kPatterns = {"*config.json",
                                    "tokenizer.*",
                                    "vocab.*",
                                    "merges.txt",
                                    "*.tiktoken",
                                    "tekken.json",
                                    "special_tokens_map.json",
                                    "chat_template.*",
                                    "added_tokens.json",
                                    "LICENSE*",
                                    "NOTICE*",
                                    "additional_chat_templates/*.jinja"};
  // These would describe the source's FP8.
  if (fnmatch("*quant*config.json", name.c_str(), 0) == 0) return false;
  return std::ranges::any_of(kPatterns, [&](const char* pattern) {
    return fnmatch(pattern, name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  });
}

}  // namespace quarry
