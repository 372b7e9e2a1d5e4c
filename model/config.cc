#include "model/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

using nlohmann::json;

struct Family {
  std::string_view type;
  bool qk_norm = false;
  // Biases on q, k and v alone, whatever the config says.
  bool fixed_bias = false;
  bool reads_mlp_bias = false;
  bool can_slide = false;
  // For keys left out. Zero: derived from the number of heads.
  int64_t head_width = 0;
  int64_t kv_heads = 0;
  int64_t max_positions = 32768;
};

constexpr std::array kFamilies = {
    Family{.type = "llama", .reads_mlp_bias = true, .max_positions = 2048},
    Family{.type = "qwen2", .fixed_bias = true, .can_slide = true, .kv_heads = 32},
    Family{.type = "qwen3", .qk_norm = true, .can_slide = true, .head_width = 128, .kv_heads = 32},
};

constexpr int64_t kMaxSize = 1 << 24;
constexpr int64_t kMaxBlocks = 1024;

bool Has(const json& config, const char* key) {
  return config.contains(key) && !config[key].is_null();
}

template <typename T>
T Get(const json& config, const char* key, std::optional<T> fallback = std::nullopt) {
  if (!Has(config, key)) {
    if (fallback) return *fallback;
    throw InputError("config.json lacks '{}'; restore it from the original model", key);
  }
  try {
    return config[key].get<T>();
  } catch (const json::type_error&) {
    throw InputError("config.json: '{}' cannot be {}", key, config[key].dump());
  }
}

int64_t Size(const json& config, const char* key, std::optional<int64_t> fallback = std::nullopt,
             int64_t limit = kMaxSize) {
  const auto size = Get<int64_t>(config, key, fallback);
  if (size < 1 || size > limit) {
    throw InputError("config.json: '{}' is {}, but must be from 1 to {}", key, size, limit);
  }
  return size;
}

[[noreturn]] void Unimplemented(std::string_view key, const json& value, std::string_view known) {
  throw InputError(
      "config.json sets '{}' to {}, which changes the model's mathematics and is not implemented; "
      "use a model with {}",
      key, value.dump(), known);
}

void Require(const json& config, const char* key, const json& value) {
  if (Has(config, key) && config[key] != value) Unimplemented(key, config[key], value.dump());
}

const Family& FindFamily(const json& config) {
  const auto type = Get<std::string>(config, "model_type");
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (family.type == type) return family;
    known.emplace_back(family.type);
  }
  throw InputError("unknown model family '{}' in config.json; use a model of the families {}", type,
                   Join(known));
}

void RefuseSlidingWindows(const json& config, const Family& family, int64_t blocks) {
  if (Has(config, "layer_types")) {
    for (const json& type : config["layer_types"]) {
      if (type != "full_attention") Unimplemented("layer_types", type, "full attention only");
    }
  } else if (family.can_slide && Get<bool>(config, "use_sliding_window", false) &&
             Get<int64_t>(config, "max_window_layers", 28) < blocks) {
    Unimplemented("use_sliding_window", true, "full attention only");
  }
}

double YarnGain(const json& rope) {
  const double factor = Get<double>(rope, "factor");
  const auto gain = [&](double k) { return factor <= 1 ? 1 : 1 + 0.1 * k * std::log(factor); };
  const double over = Get<double>(rope, "mscale", 0);
  const double under = Get<double>(rope, "mscale_all_dim", 0);
  return Get<double>(rope, "attention_factor",
                     over != 0 && under != 0 ? gain(over) / gain(under) : gain(1));
}

// The share of channel pair `pair` that YaRN slows down.
double YarnShare(const json& rope, double theta, double trained, double width, double pair) {
  const auto pair_with = [&](double turns) {
    return width * std::log(trained / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  double low = pair_with(Get<double>(rope, "beta_fast", 32));
  double high = pair_with(Get<double>(rope, "beta_slow", 1));
  if (Get<bool>(rope, "truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  return std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

double Llama3Share(const json& rope, double trained, double frequency) {
  const double low = Get<double>(rope, "low_freq_factor");
  const double high = Get<double>(rope, "high_freq_factor");
  const double turns = trained * frequency / (2 * std::numbers::pi);
  return 1 - std::clamp((turns - low) / (high - low), 0.0, 1.0);
}

void ReadRope(const json& config, int64_t max_positions, Architecture& architecture) {
  json rope = Get<json>(config, "rope_scaling", json::object());
  if (rope.empty()) rope = Get<json>(config, "rope_parameters", json::object());
  Require(config, "partial_rotary_factor", 1);
  Require(rope, "partial_rotary_factor", 1);
  Require(config, "rope_interleaved", false);

  const auto type = Get<std::string>(rope, "rope_type", Get<std::string>(rope, "type", "default"));
  const auto theta = Get<double>(rope, "rope_theta", Get<double>(config, "rope_theta", 1e4));
  constexpr const char* kTrained = "original_max_position_embeddings";
  const auto trained = Get<double>(config, kTrained, Get<double>(rope, kTrained, max_positions));
  const auto width = static_cast<double>(architecture.head_width);

  for (int pair = 0; pair < width / 2; ++pair) {
    double frequency = std::pow(theta, -2 * pair / width);
    double slowed = 0;
    if (type == "linear") {
      slowed = 1;
    } else if (type == "llama3") {
      slowed = Llama3Share(rope, trained, frequency);
    } else if (type == "yarn") {
      slowed = YarnShare(rope, theta, trained, width, pair);
    } else if (type != "default" && type != "dynamic") {
      // Dynamic scaling begins past max_position_embeddings, where no sample reaches.
      Unimplemented("rope_type", type, "default, linear, dynamic, llama3 or yarn RoPE");
    }
    if (slowed > 0) frequency *= 1 - slowed + slowed / Get<double>(rope, "factor");
    if (!std::isfinite(frequency)) throw InputError("config.json: the RoPE settings are invalid");
    architecture.rope_frequencies.push_back(static_cast<float>(frequency));
  }
  if (type == "yarn") architecture.rope_gain = static_cast<float>(YarnGain(rope));
}

Architecture ReadShapes(const json& config, const Family& family) {
  Architecture a;
  a.blocks = Size(config, "num_hidden_layers", std::nullopt, kMaxBlocks);
  a.vocabulary = Size(config, "vocab_size");
  a.width = Size(config, "hidden_size");
  a.mlp_width = Size(config, "intermediate_size");
  a.heads = Size(config, "num_attention_heads");
  const bool derive_kv = family.kv_heads == 0 || config.contains("num_key_value_heads");
  a.kv_heads = Size(config, "num_key_value_heads", derive_kv ? a.heads : family.kv_heads);
  a.head_width =
      Size(config, "head_dim", family.head_width > 0 ? family.head_width : a.width / a.heads, 4096);
  if (a.heads % a.kv_heads != 0 || a.head_width % 2 != 0) {
    throw InputError("config.json: {} heads of width {} cannot share {} key/value heads", a.heads,
                     a.head_width, a.kv_heads);
  }
  a.norm_epsilon = Get<float>(config, "rms_norm_eps", 1e-6F);
  a.qk_norm = family.qk_norm;
  a.output_bias = !family.fixed_bias && Get<bool>(config, "attention_bias", false);
  a.qkv_bias = family.fixed_bias || a.output_bias;
  a.mlp_bias = family.reads_mlp_bias && Get<bool>(config, "mlp_bias", false);
  if (Get<bool>(config, "tie_word_embeddings", false)) a.head = a.embedding;
  return a;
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
  const json config = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) {
    throw InputError("config.json is not a JSON object; restore it from the original model");
  }
  const Family& family = FindFamily(config);
  if (Has(config, "quantization_config")) {
    throw InputError(
        "config.json has a 'quantization_config': the model is quantized already; use the "
        "original");
  }
  for (const std::string& name :
       Get<std::vector<std::string>>(config, "architectures", std::vector<std::string>())) {
    if (!name.ends_with("ForCausalLM"))
      Unimplemented("architectures", name, "a ...ForCausalLM head");
  }
  if (Get<json>(config, "auto_map", json::object()).contains("AutoModelForCausalLM")) {
    throw InputError(
        "config.json has an 'auto_map': the model brings code of its own, which Quarry does not "
        "run; remove the key if the model is a plain {}",
        family.type);
  }
  Require(config, "hidden_act", "silu");
  Require(config, "is_causal", true);

  ModelConfig model{.architecture = ReadShapes(config, family)};
  model.max_positions = Size(config, "max_position_embeddings", family.max_positions);
  model.first_token = FirstToken(config, model.architecture.vocabulary);
  RefuseSlidingWindows(config, family, model.architecture.blocks);
  ReadRope(config, model.max_positions, model.architecture);
  return model;
}

}  // namespace quarry
