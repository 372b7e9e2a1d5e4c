#include "model/config/config.h"

#include <algorithm>
#include <cmath>

#include "base/json_depth.h"
#include "model/config/families.h"
#include "model/config/keys.h"
#include "model/config/rope.h"

namespace quarry {
namespace {

using namespace keys;

constexpr int64_t kMaxBlocks = 1024;
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxHeadWidth = 4096;

// The decoder's keys, with the family's defaults.
json DecoderKeys(const json& file, const Family& family) {
  json config = {{"max_position_embeddings", 32768}};
  config.update(json::parse(family.defaults));
  if (file["model_type"] == family.wrapper) {
    config.update(Section(file, "text_config"));
    for (const char* key : {"tie_word_embeddings", "bos_token_id", "eos_token_id"}) {
      if (Has(file, key) && file[key] != false) config[key] = file[key];
    }
    // Only the text-only class applies it.
    config.erase("final_logit_softcapping");
  } else {
    config.update(file);
  }
  config.update(json::parse(family.fixed));
  return config;
}

void RefuseOtherModels(const json& file, const Family& family) {
  for (const std::string& name :
       Get<std::vector<std::string>>(file, "architectures", std::vector<std::string>())) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("ForConditionalGeneration")) {
      Unimplemented("architectures", name, "a ...ForCausalLM head");
    }
  }
  if (!family.adopted_code && Section(file, "auto_map").contains("AutoModelForCausalLM")) {
    throw InputError(
        "config.json has an 'auto_map': the model brings code of its own, which Quarry does not "
        "run; remove the key if the model is a plain {}",
        family.type);
  }
}

void ReadSourceScales(const json& file, Architecture& a) {
  if (!Has(file, "quantization_config")) return;
  const json quantization = Section(file, "quantization_config");
  if (quantization.value("quant_method", json()) != "fp8") {
    throw InputError(
        "config.json has a 'quantization_config' other than \"fp8\": the model is quantized "
        "already; use the original");
  }
  constexpr const char* kKey = "weight_block_size";
  if (quantization.contains(kKey) && !Has(quantization, kKey)) return;
  const auto block = Get<std::vector<int64_t>>(quantization, kKey, std::vector<int64_t>{128, 128});
  if (block.size() != 2 || std::ranges::min(block) < 1) {
    throw InputError("config.json: '{}' must be two sizes", kKey);
  }
  a.fp8_rows = block[0];
  a.fp8_columns = block[1];
}

void ReadAttention(const json& config, const Family& family, Architecture& a) {
  a.heads = Size(config, "num_attention_heads");
  a.kv_heads = Size(config, "num_key_value_heads", a.heads);
  a.head_width = Size(config, "head_dim", a.width / a.heads, kMaxHeadWidth);
  if (a.heads % a.kv_heads != 0) {
    throw InputError("config.json: {} heads cannot share {} key/value heads", a.heads, a.kv_heads);
  }
  a.qk_norm = family.qk_norm;
  a.gated_attention = family.gated_attention;
  a.output_bias =
      family.bias == Family::kConfiguredBias && Get<bool>(config, "attention_bias", false);
  a.qkv_bias = family.bias == Family::kQkvBias || a.output_bias;
}

Mixing UsualMixing(const json& config, const Family& family, int64_t block) {
  const auto unless_every = [&](const char* key, int64_t fallback, Mixing mixing) {
    return (block + 1) % Size(config, key, fallback) == 0 ? Mixing::kFull : mixing;
  };
  switch (family.pattern) {
    case Family::kAllFull:
      return Mixing::kFull;
    case Family::kAllWindowed:
      return Mixing::kWindowed;
    case Family::kLateWindowed:
      return block < Get<int64_t>(config, "max_window_layers", 28) ? Mixing::kFull
                                                                   : Mixing::kWindowed;
    case Family::kMostlyWindowed:
      return unless_every("sliding_window_pattern", 6, Mixing::kWindowed);
    case Family::kMostlyDelta:
      break;
  }
  return unless_every("full_attention_interval", 4, Mixing::kDelta);
}

void ReadMixing(const json& config, const Family& family, Architecture& a) {
  const bool hybrid = family.pattern == Family::kMostlyDelta;
  if (!hybrid && family.pattern != Family::kAllFull && Has(config, "sliding_window") &&
      Get<bool>(config, "use_sliding_window", true)) {
    a.window = Size(config, "sliding_window");
  }
  const auto types =
      Get<std::vector<std::string>>(config, "layer_types", std::vector<std::string>());
  if (!types.empty() && std::ssize(types) < a.blocks) {
    throw InputError("config.json has {} 'layer_types' for {} blocks; restore it from the original",
                     types.size(), a.blocks);
  }
  for (int64_t block = 0; block < a.blocks; ++block) {
    Mixing mixing = UsualMixing(config, family, block);
    if (mixing == Mixing::kWindowed && a.window == 0) mixing = Mixing::kFull;
    if (!types.empty()) {
      const bool other = types[block] != "full_attention";
      const bool known = hybrid ? types[block] == "linear_attention"
                                : types[block] == "sliding_attention" && a.window > 0;
      // In the families with one kind of block, runtimes differ on whether the list counts.
      const bool contradicts =
          family.pattern == Family::kAllWindowed && other != (mixing == Mixing::kWindowed);
      if ((other && !known) || contradicts) {
        Unimplemented("layer_types", types[block], "the kinds of attention that its family has");
      }
      mixing = !other ? Mixing::kFull : hybrid ? Mixing::kDelta : Mixing::kWindowed;
    }
    a.mixing.push_back(mixing);
  }
  if (!hybrid) return;
  a.delta = {Size(config, "linear_num_key_heads", 16),
             Size(config, "linear_num_value_heads", 32),
             Size(config, "linear_key_head_dim", 128, kMaxHeadWidth),
             Size(config, "linear_value_head_dim", 128, kMaxHeadWidth),
             Size(config, "linear_conv_kernel_dim", 4),
             family.interleaved_delta};
  if (a.delta.value_heads % a.delta.key_heads != 0) {
    throw InputError("config.json: {} linear value heads cannot share {} key heads",
                     a.delta.value_heads, a.delta.key_heads);
  }
}

void ReadMlps(const json& config, const Family& family, Architecture& a) {
  const auto dense = Get<std::vector<int64_t>>(config, "mlp_only_layers", std::vector<int64_t>());
  for (int64_t block = 0; block < a.blocks; ++block) {
    a.has_experts.push_back(family.experts && std::ranges::count(dense, block) == 0 &&
                            (block + 1) % Size(config, "decoder_sparse_step", 1) == 0);
    if (!a.has_experts.back()) a.mlp_width = Size(config, "intermediate_size");
  }
  a.mlp_bias = family.type == "llama" && Get<bool>(config, "mlp_bias", false);
  if (!family.experts) return;
  ExpertShape& e = a.experts;
  e.count = Size(config, Has(config, "num_local_experts") ? "num_local_experts" : "num_experts",
                 std::nullopt, kMaxExperts);
  e.active = Size(config, "num_experts_per_tok", std::nullopt, e.count);
  e.renormalize = Get<bool>(config, "norm_topk_prob");
  e.mixtral_names = family.mixtral_names;
  e.width = Size(config, e.mixtral_names ? "intermediate_size" : "moe_intermediate_size");
  constexpr const char* kShared = "shared_expert_intermediate_size";
  if (Get<int64_t>(config, kShared, 0) != 0) e.shared_width = Size(config, kShared);
}

void ReadGemma(const json& config, Architecture& a) {
  Require(config, "hidden_activation", "gelu_pytorch_tanh");
  Require(config, "use_bidirectional_attention", false);
  a.activation = Activation::kGelu;
  a.sandwich_norms = true;
  a.embedding_gain = std::sqrt(static_cast<float>(a.width));
  a.query_gain = std::sqrt(static_cast<float>(a.head_width) /
                           static_cast<float>(Size(config, "query_pre_attn_scalar")));
  a.logit_cap = Get<float>(config, "final_logit_softcapping", 0);
}

std::optional<int64_t> FirstToken(const json& config, int64_t vocabulary) {
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    json id = config.value(key, json());
    if (id.is_array() && !id.empty()) id = json(id.front());
    if (id.is_number_unsigned() && id < vocabulary) return id.get<int64_t>();
  }
  return std::nullopt;
}

}  // namespace

ModelConfig ParseConfig(std::string_view text) {
  RequireShallowJson(text, "config.json");
  const json file = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!file.is_object()) {
    throw InputError("config.json is not a JSON object; restore it from the original model");
  }
  const Family& family = FindFamily(Get<std::string>(file, "model_type"));
  RefuseOtherModels(file, family);
  const json config = DecoderKeys(file, family);
  Require(config, "hidden_act", "silu");
  Require(config, "is_causal", true);

  ModelConfig model;
  Architecture& a = model.architecture;
  ReadSourceScales(file, a);
  a.blocks = Size(config, "num_hidden_layers", std::nullopt, kMaxBlocks);
  a.vocabulary = Size(config, "vocab_size");
  a.width = Size(config, "hidden_size");
  a.norm_epsilon = Get<float>(config, "rms_norm_eps", 1e-6F);
  a.norm_offset = family.offset_norms ? 1 : 0;
  a.joined_layers = family.joined_layers;
  a.tied = Get<bool>(config, "tie_word_embeddings", false);
  ReadAttention(config, family, a);
  ReadMixing(config, family, a);
  ReadMlps(config, family, a);
  if (family.gemma) ReadGemma(config, a);
  model.max_positions = Size(config, "max_position_embeddings");
  ReadRopes(config, family, model);
  if (family.pattern == Family::kMostlyDelta) model.mrope_sections = ReadSections(config, a.rope);
  model.family = family.type;
  model.first_token = FirstToken(config, a.vocabulary);
  const auto mtp_blocks = Get<int64_t>(config, "mtp_num_hidden_layers", 0);
  model.announces_mtp = mtp_blocks > 0;
  model.may_have_mtp =
      family.mtp && mtp_blocks <= 1 && !Get<bool>(config, "mtp_use_dedicated_embeddings", false);
  return model;
}

}  // namespace quarry
