#pragma once

#include <nlohmann/json_fwd.hpp>

#include "model/config/config.h"
#include "model/config/families.h"

namespace quarry {

// Sets both of a model's RoPEs, given its head width, from either spelling of a config
// whose defaults are filled in.
void ReadRopes(const nlohmann::json& config, const Family& family, ModelConfig& model);

// Those of an M-RoPE. Where the config has none that fit, time turns all pairs.
std::vector<uint32_t> ReadSections(const nlohmann::json& config, const Rope& rope);

}  // namespace quarry
