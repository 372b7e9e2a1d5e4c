#include "model/checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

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
    const TensorType& type = found->second.type;
    if (type.shape != shape) {
      throw InputError("{} has shape {}, but config.json implies {}; use the weights' own config",
                       name, json(type.shape).dump(), json(shape).dump());
    }
    if (type.dtype != "BF16" && type.dtype != "F16" && type.dtype != "F32") {
      throw InputError("{} has type {}; use a checkpoint in BF16, F16 or F32", name, type.dtype);
    }
  }
  if (!missing.empty()) {
    throw InputError(
        "the checkpoint lacks {} tensors that config.json implies, among them {}; download or "
        "copy the whole model again",
        missing.size(), Join(std::span(missing).first(std::min<size_t>(missing.size(), 3))));
  }
  for (int64_t block = 0; block < architecture.blocks; ++block) {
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
  TensorIndex tensors;
  for (const auto& [name, shard] : ReadWeightMap(folder)) {
    if (!folder.Has(shard)) {
      throw InputError("shard {} is missing from {}; download or copy it again", shard,
                       folder.location);
    }
    if (!shards.contains(shard)) shards[shard] = folder.read_header(shard);
    const auto found = shards[shard].find(name);
    if (found == shards[shard].end()) {
      throw InputError("shard {} lacks {}, which {} places there; download or copy both again",
                       shard, name, kIndexFile);
    }
    tensors.insert(*found);
  }
  return tensors;
}

Checkpoint OpenCheckpoint(const ModelFolder& folder) {
  if (!folder.Has("config.json")) {
    throw InputError("{} has no config.json; set 'model' to the model's own folder or Hub id",
                     folder.location);
  }
  Checkpoint checkpoint{ParseConfig(folder.read_file("config.json")), ReadTensorIndex(folder)};
  Architecture& architecture = checkpoint.config.architecture;
  // Like transformers, use a stored head even where the config says that it is tied.
  if (const std::string head = Architecture().head; checkpoint.tensors.contains(head)) {
    architecture.head = head;
  }
  CheckTensors(architecture, checkpoint.tensors);
  return checkpoint;
}

bool IsSideFile(const std::string& name) {
  // By name, not by type: a working folder may hold notes, data or keys that must not travel.
  constexpr std::array kPatterns = {"*config.json",
                                    "tokenizer.*",
                                    "vocab.*",
                                    "merges.txt",
                                    "*.tiktoken",
                                    "special_tokens_map.json",
                                    "chat_template.*",
                                    "added_tokens.json",
                                    "LICENSE*",
                                    "NOTICE*",
                                    "additional_chat_templates/*.jinja"};
  return std::ranges::any_of(kPatterns, [&](const char* pattern) {
    return fnmatch(pattern, name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  });
}

}  // namespace quarry
