#include "model/architecture.h"

#include <nlohmann/json.hpp>

namespace quarry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rope, frequencies, gain, long_frequencies, short_tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeltaShape, key_heads, value_heads, key_width, value_width, taps,
                                   interleaved)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ExpertShape, count, active, renormalize, width, shared_width,
                                   mixtral_names)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Architecture, blocks, vocabulary, width, mlp_width, heads,
                                   kv_heads, head_width, norm_epsilon, mixing, has_experts, rope,
                                   window_rope, window, delta, experts, qk_norm, qkv_bias,
                                   output_bias, mlp_bias, gated_attention, joined_layers,
                                   sandwich_norms, norm_offset, query_gain, embedding_gain,
                                   activation, logit_cap, prefix, head_layer, tied, fp8_rows,
                                   fp8_columns)

std::string ToJson(const Architecture& architecture) { return nlohmann::json(architecture).dump(); }

Architecture ArchitectureFromJson(std::string_view json) { return nlohmann::json::parse(json); }

}  // namespace quarry
