#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/architecture.h"

namespace quarry {

// A RoPE as the config words it, for runtimes that work out the frequencies themselves.
struct RopeKeys {
  // "default" if nothing is scaled.
  std::string type;
  double theta = 0;
  double factor = 1;
  // The context before it was stretched.
  int64_t trained = 0;
  // For llama3.
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  // For yarn: the slowing begins and ends where it does by default.
  bool usual_ramp = true;
};

struct ModelConfig {
  // The decoder's `model_type`.
  std::string family;
  // Without what only the tensors can tell: their prefix, and whether the MTP block is there.
  Architecture architecture;
  int64_t max_positions = 0;
  RopeKeys rope;
  RopeKeys window_rope;
  // For hybrid models: the pairs of channels that time, height and width each turn.
  std::vector<uint32_t> mrope_sections;
  // What a text begins with: the BOS token, or else the EOS token that ended the one before.
  std::optional<int64_t> first_token;
  bool may_have_mtp = false;
  bool announces_mtp = false;
};

// Reads a config.json as transformers does. An unknown family, or a setting that changes the
// mathematics and is not implemented, is an InputError.
ModelConfig ParseConfig(std::string_view json);

}  // namespace quarry
