#include "stages/formats/onnx/genai_config.h"

#include <algorithm>

#include "stages/formats/onnx/target.h"

namespace quarry::onnx_export {
namespace {

using nlohmann::json;

// The runtime goes by it to feed positions, and to restart Phi-3 when its RoPE changes.
std::string ModelType(const std::string& family) {
  if (family == "qwen3_next") return "qwen3_5_moe_text";
  return family == "mixtral" || family == "qwen3_moe" ? "decoder" : family;
}

// An entry for each name, which stands for itself, and those of the key and value caches.
json Ports(const std::vector<std::string>& names, bool past) {
  json ports;
  for (const std::string& name : names) ports[name] = name;
  for (const std::string kind : {"key", "value"}) {
    ports[(past ? "past_" : "present_") + kind + "_names"] =
        (past ? "past_key_values.%d." : "present.%d.") + kind;
  }
  return ports;
}

json Decoder(const Architecture& a, const proto::OnnxSettings& settings) {
  json inputs = Ports({settings.embeddings() ? "input_ids" : "inputs_embeds", "attention_mask"},
                      /*past=*/true);
  if (settings.takes_positions()) inputs["position_ids"] = "position_ids";
  json outputs = Ports({}, /*past=*/false);
  if (settings.head()) outputs["logits"] = "logits";
  if (settings.hidden_states()) outputs["hidden_states"] = "hidden_states";
  if (std::ranges::count(a.mixing, Mixing::kDelta) > 0) {
    for (const std::string kind : {"conv", "recurrent"}) {
      inputs["past_" + kind + "_names"] = "past.%d." + kind;
      outputs["present_" + kind + "_names"] = "present.%d." + kind;
    }
  }

  const Provider& provider = FindProvider(settings.provider());
  json options = json::array();
  if (!provider.is_cpu()) options.push_back(json::parse(provider.options));
  if (!provider.has_if && !settings.takes_positions() && HasTwoRopes(a, settings)) {
    options[0].front()["multi_rotary_cache_concat_offset"] = std::to_string(a.rope.short_tokens);
  }
  return {{"filename", kModelFile},
          {"head_size", a.head_width},
          {"hidden_size", a.width},
          {"num_attention_heads", a.heads},
          {"num_key_value_heads", a.kv_heads},
          {"num_hidden_layers", a.blocks},
          {"inputs", inputs},
          {"outputs", outputs},
          {"session_options", {{"log_id", "onnxruntime-genai"}, {"provider_options", options}}}};
}

json Search(const json& generation, const proto::OnnxSettings& settings) {
  json search = {{"do_sample", false},
                 {"temperature", 1.0},
                 {"top_k", 50},
                 {"top_p", 1.0},
                 {"repetition_penalty", 1.0}};
  for (auto& [key, value] : search.items()) {
    const json own = generation.value(key, json());
    if (value.is_boolean() ? own.is_boolean() : own.is_number()) value = own;
  }
  search.update({{"max_length", settings.context()},
                 {"min_length", 0},
                 {"num_beams", 1},
                 {"num_return_sequences", 1},
                 {"past_present_share_buffer", settings.grouped_attention()}});
  return search;
}

}  // namespace

json GenaiConfig(const proto::ConfigureOnnxTask& task, const SideFiles& files) {
  const Architecture a = ArchitectureFromJson(task.architecture());
  const SpecialTokens tokens = ReadSpecialTokens(files);
  const json model = {{"type", ModelType(task.family())},
                      {"vocab_size", a.vocabulary},
                      {"context_length", task.settings().context()},
                      {"bos_token_id", tokens.bos.value_or(tokens.stops.back())},
                      {"pad_token_id", tokens.pad.value_or(tokens.stops.back())},
                      {"eos_token_id", tokens.stops},
                      {"decoder", Decoder(a, task.settings())}};
  return {{"model", model},
          {"search", Search(ReadJson(files, "generation_config.json"), task.settings())}};
}

json TokenizerConfig(const SideFiles& files, int64_t context) {
  json config = ReadJson(files, "tokenizer_config.json");
  if (!config["tokenizer_class"].is_string()) config["tokenizer_class"] = "PreTrainedTokenizerFast";
  // The usual stand-in for no limit, 1e30, is no integer.
  config["model_max_length"] = context;

  // One template, not several by name.
  const json chosen = DefaultTemplate(config["chat_template"]);
  config.erase("chat_template");
  if (chosen.is_string()) config["chat_template"] = chosen;
  return config;
}

json MtpPatch(const proto::ExportOnnxTask& task, const onnx::GraphProto& graph) {
  const Architecture a = ArchitectureFromJson(task.weights().architecture());
  json shared = json::array();
  for (const onnx::TensorProto& tensor : graph.initializer()) {
    const Place place = PlaceOf(tensor);
    // The list is for sharing a device's memory. On the CPU, the runtime fails on any entry.
    if (place.file != kModelDataFile || task.settings().provider() == "cpu") continue;
    shared.push_back({{"name", tensor.name()},
                      {"data_file", place.file},
                      {"offset", std::to_string(place.offset)},
                      {"length", std::to_string(place.length)},
                      {"data_type", tensor.data_type()},
                      {"shape", TypeOf(tensor).shape}});
  }
  json outputs = Ports({"logits"}, /*past=*/false);
  outputs["hidden_states"] = "hidden_states_out";
  const json mtp = {
      {"enabled", true},
      {"filename", kMtpFile},
      {"num_hidden_layers", 1},
      {"num_key_value_heads", a.kv_heads},
      {"head_size", a.head_width},
      {"main_hidden_states", "hidden_states"},
      {"inputs",
       Ports({"input_ids", "hidden_states", "attention_mask", "position_ids"}, /*past=*/true)},
      {"outputs", outputs},
      {"shared_initializers", shared}};
  return {{"model", {{"mtp", mtp}, {"decoder", {{"shared_initializers", shared}}}}}};
}

}  // namespace quarry::onnx_export
