#include "stages/formats/gguf/model_keys.h"

#include <cmath>

#include "stages/formats/gguf/entries.h"
#include "stages/formats/table/runtime.h"

namespace quarry::gguf {
namespace {

// What llama.cpp is to divide each plain frequency by.
std::vector<float> Factors(const std::vector<float>& frequencies, double theta) {
  std::vector<float> factors;
  for (const float frequency : frequencies) {
    const double along =
        static_cast<double>(factors.size()) / static_cast<double>(frequencies.size());
    factors.push_back(static_cast<float>(std::pow(theta, -along) / frequency));
  }
  return factors;
}

void SetRope(const ModelConfig& config, const std::string& prefix, Header& header) {
  const RopeKeys& keys = config.rope;
  const Rope& rope = config.architecture.rope;
  header.SetReal(prefix + "freq_base", keys.theta);
  header.SetCount(prefix + "dimension_count", 2 * std::ssize(rope.frequencies));
  if (keys.type == "linear" || keys.type == "yarn") {
    header.SetText(prefix + "scaling.type", keys.type);
    header.SetReal(prefix + "scaling.factor", keys.factor);
  }
  if (keys.type == "yarn" || keys.type == "longrope") {
    // llama.cpp applies YaRN's usual gain by itself.
    const double usual = keys.type == "yarn" ? 1 + 0.1 * std::log(std::max(1.0, keys.factor)) : 1;
    header.SetCount(prefix + "scaling.original_context_length", keys.trained);
    header.SetReal(prefix + "scaling.attn_factor", rope.gain / usual);
  }
  if (keys.type == "llama3") {
    header.AddConstant("rope_freqs.weight", Factors(rope.frequencies, keys.theta));
  } else if (keys.type == "longrope") {
    header.AddConstant("rope_factors_long.weight", Factors(rope.long_frequencies, keys.theta));
    header.AddConstant("rope_factors_short.weight", Factors(rope.frequencies, keys.theta));
  }
}

void SetDeltaNet(const ModelConfig& config, const std::string& prefix, Header& header) {
  const DeltaShape& d = config.architecture.delta;
  header.SetCount(prefix + "ssm.conv_kernel", d.taps);
  header.SetCount(prefix + "ssm.state_size", d.key_width);
  header.SetCount(prefix + "ssm.group_count", d.key_heads);
  header.SetCount(prefix + "ssm.time_step_rank", d.value_heads);
  header.SetCount(prefix + "ssm.inner_size", d.values());
  header.SetCount(prefix + "full_attention_interval", table::FullInterval(config.architecture));
  if (d.interleaved) return;
  std::vector<int32_t> sections(config.mrope_sections.begin(), config.mrope_sections.end());
  sections.push_back(0);
  header.SetList(prefix + "rope.dimension_sections", sections);
}

}  // namespace

void CheckModel(const ModelConfig& config) {
  const Architecture& a = config.architecture;
  const std::string name = ArchitectureName(config.family);
  const table::Limits limits("gguf", "llama.cpp");
  limits.Require(!a.output_bias || name == "llama", "has no 'attention_bias' for its family");
  limits.Require((name != "qwen2" && name != "phi3") || a.heads * a.head_width == a.width,
                 "needs the heads of its family to add up to 'hidden_size'");
  if (a.experts.count > 0) {
    limits.Require(std::ranges::count(a.has_experts, false) == 0, "needs experts in every block");
    limits.Require(a.experts.renormalize, "needs 'norm_topk_prob' to be true");
    limits.Require(a.delta.key_heads == 0 || a.experts.shared_width > 0, "needs a shared expert");
  }
  limits.Require(a.delta.key_width == a.delta.value_width,
                 "needs 'linear_key_head_dim' and 'linear_value_head_dim' to be equal");
  if (a.delta.key_heads > 0 || RunsWindows(config)) {
    limits.Require(table::FullInterval(a) > 0,
                   "needs full attention at even intervals in 'layer_types'");
  }
  const std::string& rope = config.rope.type;
  limits.Require((rope != "llama3" || name == "llama") && (rope != "longrope" || name == "phi3"),
                 std::format("has no {} RoPE for its family", rope));
  limits.Require(config.rope.usual_ramp, "reads no 'beta_fast', 'beta_slow' or 'truncate'");
  if (RunsWindows(config) && table::HasWindows(a)) {
    limits.Require(config.window_rope.type == "default" && rope != "yarn",
                   "scales Gemma's RoPE only linearly, and only for full attention");
  }
}

bool RunsWindows(const ModelConfig& config) { return ArchitectureName(config.family) == "gemma3"; }

// llama.cpp's Qwen3-Next has no MTP head.
bool HasMtp(const proto::Output& keys, const Architecture& a) {
  const bool can = a.has_mtp() && !a.delta.interleaved;
  if (keys.mtp() && !can) {
    throw InputError(
        "output '{}' has 'mtp: true', but the model has no MTP head that llama.cpp runs; remove "
        "the key",
        keys.name());
  }
  return can && (!keys.has_mtp() || keys.mtp());
}

void SetModelKeys(const proto::Output& keys, const ModelConfig& config, Header& header) {
  const Architecture& a = config.architecture;
  const std::string prefix = ArchitectureName(config.family) + ".";
  const auto set = [&](const char* key, int64_t value) {
    if (value > 0) header.SetCount(prefix + key, value);
  };
  const int64_t mtp_blocks = HasMtp(keys, a) ? 1 : 0;
  set("block_count", a.blocks + mtp_blocks);
  set("nextn_predict_layers", mtp_blocks);
  set("context_length", table::ChooseContext(keys, config, RunsWindows(config)));
  set("vocab_size", a.vocabulary);
  set("embedding_length", a.width);
  set("feed_forward_length", a.experts.count > 0 ? a.experts.width : a.mlp_width);
  set("attention.head_count", a.heads);
  set("attention.head_count_kv", a.kv_heads);
  set("attention.key_length", a.head_width);
  set("attention.value_length", a.head_width);
  header.SetReal(prefix + "attention.layer_norm_rms_epsilon", a.norm_epsilon);
  set("expert_count", a.experts.count);
  set("expert_used_count", a.experts.active);
  set("expert_feed_forward_length", a.experts.width);
  set("expert_shared_feed_forward_length", a.experts.shared_width);
  SetRope(config, prefix + "rope.", header);
  if (a.delta.key_heads > 0) SetDeltaNet(config, prefix, header);
  if (a.logit_cap > 0) header.SetReal(prefix + "final_logit_softcapping", a.logit_cap);
  if (RunsWindows(config) && table::HasWindows(a)) {
    set("attention.sliding_window", a.window);
    set("attention.sliding_window_pattern", table::FullInterval(a));
    header.SetReal(prefix + "rope.freq_base_swa", config.window_rope.theta);
  }
}

}  // namespace quarry::gguf
