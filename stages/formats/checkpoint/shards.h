#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "model/safetensors.h"

namespace quarry {

inline constexpr uint64_t kShardBytes = 5'000'000'000;

// Copies tensors into model.safetensors or, past `shard_bytes`, into numbered shards and their
// index, in little memory. `place` gives the path for a file name.
void WriteShards(const TensorIndex& tensors, uint64_t shard_bytes,
                 const std::function<fs::path(const std::string&)>& place);

}  // namespace quarry
