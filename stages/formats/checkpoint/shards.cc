#include "stages/formats/checkpoint/shards.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>

namespace quarry {

void WriteShards(const TensorIndex& tensors, uint64_t shard_bytes,
                 const std::function<fs::path(const std::string&)>& place) {
  std::vector<std::map<std::string, TensorType>> shards(1);
  uint64_t filled = 0;
  uint64_t total = 0;
  for (const auto& [name, tensor] : tensors) {
    if (filled > 0 && filled + tensor.type.bytes() > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back()[name] = tensor.type;
    filled += tensor.type.bytes();
    total += tensor.type.bytes();
  }

  nlohmann::json index = {{"metadata", {{"total_size", total}}}};
  std::vector<std::byte> buffer(1 << 20);
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file =
        shards.size() == 1 ? "model.safetensors"
                           : std::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    const SafetensorsWriter writer(place(file), shards[i]);
    for (const auto& [name, type] : shards[i]) {
      index["weight_map"][name] = file;
      for (uint64_t done = 0; done < type.bytes(); done += buffer.size()) {
        const auto piece = std::span(buffer).first(std::min(buffer.size(), type.bytes() - done));
        ReadBytes(tensors.at(name), piece, done);
        writer.Write(name, piece, done);
      }
      writer.file().StartWriteback();
    }
  }
  if (shards.size() > 1) WriteFile(place("model.safetensors.index.json"), index.dump(2) + "\n");
}

}  // namespace quarry
