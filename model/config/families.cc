#include "model/config/families.h"

#include <array>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

constexpr std::array kFamilies = {
    Family{.type = "llama", .defaults = R"({"max_position_embeddings": 2048})"},
    Family{.type = "mistral",
           .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096,
                           "max_position_embeddings": 131072})",
           .pattern = Family::kAllWindowed,
           .bias = Family::kNoBias},
    Family{.type = "mixtral",
           .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                           "max_position_embeddings": 131072, "num_experts": 8,
                           "num_experts_per_tok": 2})",
           .fixed = R"({"norm_topk_prob": true})",
           .pattern = Family::kAllWindowed,
           .bias = Family::kNoBias,
           .experts = true,
           .mixtral_names = true},
    Family{.type = "qwen2",
           .defaults = R"({"num_key_value_heads": 32, "use_sliding_window": false,
                           "sliding_window": 4096})",
           .pattern = Family::kLateWindowed,
           .bias = Family::kQkvBias},
    Family{.type = "qwen3",
           .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false,
                           "sliding_window": 4096})",
           .pattern = Family::kLateWindowed,
           .qk_norm = true},
    Family{.type = "qwen3_moe",
           .defaults = R"({"num_key_value_heads": 4, "use_sliding_window": false,
                           "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
                           "moe_intermediate_size": 768, "norm_topk_prob": false})",
           .fixed = R"({"shared_expert_intermediate_size": 0})",
           .pattern = Family::kAllWindowed,
           .experts = true,
           .qk_norm = true},
    Family{.type = "qwen3_next",
           .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                           "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
                           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
           .pattern = Family::kMostlyDelta,
           .experts = true,
           .partial_rope = true,
           .mtp = true,
           .qk_norm = true,
           .gated_attention = true,
           .offset_norms = true,
           .interleaved_delta = true},
    Family{.type = "qwen3_5_text",
           .wrapper = "qwen3_5",
           .defaults = R"({"num_key_value_heads": 4, "head_dim": 256,
                           "partial_rotary_factor": 0.25})",
           .pattern = Family::kMostlyDelta,
           .partial_rope = true,
           .mtp = true,
           .qk_norm = true,
           .gated_attention = true,
           .offset_norms = true},
    Family{.type = "qwen3_5_moe_text",
           .wrapper = "qwen3_5_moe",
           .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                           "num_experts": 256, "num_experts_per_tok": 8,
                           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
           .fixed = R"({"norm_topk_prob": true, "mlp_only_layers": [], "decoder_sparse_step": 1})",
           .pattern = Family::kMostlyDelta,
           .experts = true,
           .partial_rope = true,
           .mtp = true,
           .qk_norm = true,
           .gated_attention = true,
           .offset_norms = true},
    Family{.type = "gemma3_text",
           .wrapper = "gemma3",
           .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                           "num_hidden_layers": 26, "num_attention_heads": 8,
                           "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                           "query_pre_attn_scalar": 256, "rope_theta": 1e6,
                           "max_position_embeddings": 131072, "tie_word_embeddings": true,
                           "bos_token_id": 2})",
           .fixed = R"({"hidden_act": null})",
           .pattern = Family::kMostlyWindowed,
           .qk_norm = true,
           .offset_norms = true,
           .gemma = true},
    Family{.type = "phi3",
           .defaults = R"({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
                           "original_max_position_embeddings": 4096})",
           .pattern = Family::kAllWindowed,
           .bias = Family::kNoBias,
           .partial_rope = true,
           .adopted_code = true,
           .joined_layers = true},
};

}  // namespace

const Family& FindFamily(std::string_view type) {
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (!type.empty() && (family.type == type || family.wrapper == type)) return family;
    known.emplace_back(family.wrapper.empty() ? family.type : family.wrapper);
  }
  throw InputError("unknown model family '{}' in config.json; use a model of the families {}", type,
                   Join(known));
}

}  // namespace quarry
