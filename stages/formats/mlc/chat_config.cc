#include "stages/formats/mlc/chat_config.h"

#include "stages/formats/mlc/conversation.h"
#include "stages/formats/table/runtime.h"

namespace quarry::mlc {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kUnused = -1;

// Both the model's section and the top level have these.
Json Sizes(const proto::Output& keys, const ModelConfig& config) {
  const bool slides = RunsWindows(keys, config);
  const int64_t reach =
      slides ? config.architecture.window : table::ChooseContext(keys, config, false);
  if (keys.prefill_chunk_size() > reach) {
    throw InputError("'prefill_chunk_size' is {}, but can be at most the context, {}",
                     keys.prefill_chunk_size(), reach);
  }
  const int64_t usual_chunk =
      std::min<int64_t>(reach, config.family.starts_with("qwen3") ? 2048 : 8192);
  return {{"vocab_size", config.architecture.vocabulary},
          {"context_window_size", slides ? kUnused : reach},
          {"sliding_window_size", slides ? reach : kUnused},
          {"prefill_chunk_size",
           keys.has_prefill_chunk_size() ? keys.prefill_chunk_size() : usual_chunk},
          // MLC's Mistral refuses a negative one, even without a window.
          {"attention_sink_size", config.family == "mistral" ? 4 : kUnused},
          {"tensor_parallel_shards", 1},
          {"pipeline_parallel_stages", 1}};
}

Json ModelSection(const ModelConfig& config, const Json& sizes) {
  const Architecture& a = config.architecture;
  const RopeKeys& rope = config.rope;
  const std::string type = ModelType(config.family);
  Json model = {{"hidden_size", a.width},
                {"intermediate_size", a.mlp_width},
                {"num_hidden_layers", a.blocks},
                {"num_attention_heads", a.heads},
                {"num_key_value_heads", a.kv_heads},
                {"head_dim", a.head_width},
                // The float's shortest digits are the config's own.
                {"rms_norm_eps", Json::parse(std::format("{}", a.norm_epsilon))},
                {"tie_word_embeddings", a.tied && type != "mistral"},
                {"max_batch_size", 128}};
  model.update(sizes);
  for (const char* key : {"sliding_window_size", "attention_sink_size"}) {
    if (type != "mistral") model.erase(key);
  }
  model[type.starts_with("qwen") ? "rope_theta" : "position_embedding_base"] = rope.theta;
  if (type == "llama") model["rope_scaling"] = nullptr;
  if (rope.type == "llama3") {
    model["rope_scaling"] = {{"rope_type", rope.type},
                             {"factor", rope.factor},
                             {"low_freq_factor", rope.low_frequency_factor},
                             {"high_freq_factor", rope.high_frequency_factor},
                             {"original_max_position_embeddings", rope.trained}};
  }
  if (type.starts_with("qwen")) model["hidden_act"] = "silu";
  if (type.starts_with("qwen3")) model["attention_bias"] = a.output_bias;
  if (type != "qwen3_5") return model;
  model.update({{"partial_rotary_factor", 2.0 * std::ssize(a.rope.frequencies) / a.head_width},
                {"full_attention_interval", table::FullInterval(a)},
                {"linear_num_key_heads", a.delta.key_heads},
                {"linear_num_value_heads", a.delta.value_heads},
                {"linear_key_head_dim", a.delta.key_width},
                {"linear_value_head_dim", a.delta.value_width},
                {"linear_conv_kernel_dim", a.delta.taps}});
  return model;
}

Json Sampling(const SideFiles& files) {
  Json sampling = {{"temperature", 1.0},
                   {"top_p", 1.0},
                   {"repetition_penalty", 1.0},
                   {"presence_penalty", 0.0},
                   {"frequency_penalty", 0.0}};
  for (const char* file : {"config.json", "generation_config.json"}) {
    const nlohmann::json given = ReadJson(files, file);
    for (const auto& [key, value] : sampling.items()) {
      if (given.contains(key) && given[key].is_number()) value = given[key].get<double>();
    }
  }
  return sampling;
}

Json TokenizerInfo(const Vocabulary& vocabulary) {
  // Whether a step of that section has all these keys.
  const auto has = [&](const char* section, const nlohmann::json& keys) {
    return std::ranges::any_of(vocabulary.Steps(section), [&](const nlohmann::json& step) {
      nlohmann::json with = step;
      with.update(keys);
      return with == step;
    });
  };
  const bool byte_level =
      has("decoder", {{"type", "ByteLevel"}}) || has("pre_tokenizer", {{"type", "ByteLevel"}});
  return {{"token_postproc_method", byte_level ? "byte_level" : "byte_fallback"},
          {"prepend_space_in_encode", has("normalizer", {{"type", "Prepend"}, {"prepend", "▁"}})},
          {"strip_space_in_decode",
           has("decoder", {{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}})}};
}

}  // namespace

std::string ModelType(const std::string& family) {
  return family == "qwen3_5_text" ? "qwen3_5" : family;
}

bool RunsWindows(const proto::Output& keys, const ModelConfig& config) {
  return config.family == "mistral" && table::HasWindows(config.architecture) &&
         !keys.has_context_window_size();
}

void CheckModel(const ModelConfig& config) {
  const Architecture& a = config.architecture;
  const std::string type = ModelType(config.family);
  if (!std::set<std::string>{"llama", "mistral", "qwen2", "qwen3", "qwen3_5"}.contains(type)) {
    throw InputError(
        "format mlc is for Llama, Mistral, Qwen2, Qwen3 and dense Qwen3.5, not for {}; use another "
        "format, such as gguf",
        config.family);
  }
  const table::Limits limits("mlc", "MLC");
  limits.Require(!a.mlp_bias && (!a.output_bias || type == "qwen3"),
                 "has no biases for its family");
  limits.Require(type != "qwen2" || a.heads * a.head_width == a.width,
                 "needs the heads of its family to add up to 'hidden_size'");
  limits.Require(config.rope.type == "default" || (config.rope.type == "llama3" && type == "llama"),
                 std::format("has no {} RoPE for its family", config.rope.type));
  limits.Require(type != "qwen3_5" || table::FullInterval(a) > 0,
                 "needs full attention at even intervals in 'layer_types'");
}

Json ChatConfig(const proto::Output& keys, const ModelConfig& config, const SideFiles& files,
                const Vocabulary& vocabulary) {
  const Json sizes = Sizes(keys, config);
  Json chat = {{"version", "0.1.0"},
               {"model_type", ModelType(config.family)},
               {"quantization", keys.type()},
               {"model_config", ModelSection(config, sizes)}};
  chat.update(sizes);
  chat["active_vocab_size"] = vocabulary.tokens.size();
  chat.update(Sampling(files));
  chat["tokenizer_files"] = Json::array();
  for (const char* name : kTokenizerFiles) {
    if (files.contains(name)) chat["tokenizer_files"].push_back(name);
  }
  const SpecialTokens& special = vocabulary.special;
  chat.update(
      {{"tokenizer_info", TokenizerInfo(vocabulary)},
       {"conv_template", Conversation(keys, config, files, vocabulary)},
       {"pad_token_id", special.pad.value_or(0)},
       {"bos_token_id", special.bos.value_or(1)},
       {"eos_token_id", special.stops.size() == 1 ? Json(special.stops[0]) : Json(special.stops)},
       {"model_task", "chat"},
       {"embedding_metadata", nullptr}});
  return chat;
}

}  // namespace quarry::mlc
