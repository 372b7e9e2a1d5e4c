#include "stages/formats/mlc/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace quarry::mlc {
namespace {

// MLC runs no Jinja. A turn is a role, `after_role`, the text and an end.
struct Style {
  std::string name;
  std::string before_system;
  std::string after_system;
  std::string user;
  std::string assistant;
  std::string after_role;
  // After the role of the turn that the model is to write.
  std::string opening;
  // Of the user's turns and of the assistant's, or of both.
  std::vector<std::string> ends;
  std::string system_message = "You are a helpful assistant.";
  // The system's text opens the user's first turn.
  bool inside_turn = false;
  // Empty if there is no such role.
  std::string tool;
};

std::vector<Style> Styles() {
  const auto chatml = [](const char* name, const std::string& thinking = "") {
    return Style{name,
                 "<|im_start|>system\n",
                 "<|im_end|>\n",
                 "<|im_start|>user",
                 "<|im_start|>assistant" + thinking,
                 "\n",
                 "\n",
                 {"<|im_end|>\n"}};
  };
  const auto llama3 = [](const char* name) {
    const std::string start = "<|start_header_id|>";
    const std::string end = "<|end_header_id|>\n\n";
    Style style{
        name, start + "system" + end, "<|eot_id|>", start + "user", start + "assistant", end,
        end,  {"<|eot_id|>"}};
    style.tool = start + "ipython";
    return style;
  };
  const auto deepseek = [](const char* name) {
    return Style{.name = name,
                 .user = "<｜User｜>",
                 .assistant = "<｜Assistant｜>",
                 .ends = {"", "<｜end▁of▁sentence｜>"},
                 .system_message = ""};
  };
  return {chatml("chatml"),
          chatml("qwen2"),
          chatml("qwen3"),
          chatml("qwen3_5", "\n<think>"),
          chatml("qwen3_5_nothink", "\n<think>\n\n</think>\n"),
          llama3("llama-3"),
          llama3("llama-3_1"),
          deepseek("deepseek_r1_qwen"),
          deepseek("deepseek_r1_llama"),
          {.name = "llama-2",
           .before_system = "[INST] <<SYS>>\n",
           .after_system = "\n<</SYS>>\n\n",
           .user = "<s>[INST]",
           .assistant = "[/INST]",
           .after_role = " ",
           .ends = {" ", " </s>"},
           .inside_turn = true,
           .tool = "[INST]"},
          {.name = "mistral_default",
           .before_system = "[INST] ",
           .user = "[INST]",
           .assistant = "[/INST]",
           .after_role = " ",
           .ends = {" ", "</s>"},
           .system_message = "",
           .inside_turn = true,
           .tool = "[INST]"},
          {"zephyr", "<|system|>\n", "</s>\n", "<|user|>", "<|assistant|>", "\n", "\n", {"</s>\n"}},
          {.name = "LM", .ends = {""}, .system_message = ""}};
}

std::string Recognize(const std::string& jinja, const std::string& family,
                      const Vocabulary& vocabulary) {
  const auto has = [&](const char* text) { return jinja.contains(text); };
  if (jinja.empty()) return "LM";
  if (has("<|im_start|>") && !has("<|im_sep|>")) {
    if (family == "qwen3_5_text")
      return has("enable_thinking is true") ? "qwen3_5_nothink" : "qwen3_5";
    return family.starts_with("qwen") ? family : "chatml";
  }
  if (has("<|start_header_id|>")) return "llama-3";
  if (has("[INST]")) return has("<<SYS>>") ? "llama-2" : "mistral_default";
  if (has("<｜Assistant｜>")) return family == "llama" ? "deepseek_r1_llama" : "deepseek_r1_qwen";
  if (has("<|user|>") && !has("<|end|>") && std::ranges::count(vocabulary.tokens, "</s>") > 0)
    return "zephyr";
  throw InputError(
      "format mlc cannot hold the model's chat template, which is of no kind that Quarry knows; "
      "give the output a 'conv_template', such as chatml, or LM for none");
}

// The one that a ChatML template puts in where a chat has none.
std::optional<std::string> OwnSystemMessage(const std::string& jinja) {
  constexpr std::string_view kStart = "<|im_start|>system";
  for (size_t at = 0; (at = jinja.find(kStart, at)) != std::string::npos;) {
    at += kStart.size();
    std::string_view text = std::string_view(jinja).substr(at, jinja.find("<|im_end|>", at) - at);
    if (text.starts_with("\\n")) text.remove_prefix(2);
    text = Trim(text);
    if (!text.empty() && text.find_first_of("{}+~\\") == std::string::npos)
      return std::string(text);
  }
  return std::nullopt;
}

}  // namespace

nlohmann::ordered_json Conversation(const proto::Output& keys, const ModelConfig& config,
                                    const SideFiles& files, const Vocabulary& vocabulary) {
  const std::vector<Style> styles = Styles();
  std::vector<std::string> names(styles.size());
  std::ranges::transform(styles, names.begin(), &Style::name);
  const std::string jinja = ReadChatTemplate(files);
  const std::string name = keys.has_conv_template()
                               ? Choose("conv_template", keys.conv_template(), names)
                               : Recognize(jinja, config.family, vocabulary);
  const Style& style = *std::ranges::find(styles, name, &Style::name);

  std::vector<int64_t> stops(keys.stop_token_ids().begin(), keys.stop_token_ids().end());
  if (!stops.empty() && std::ranges::max(stops) >= config.architecture.vocabulary) {
    throw InputError("'stop_token_ids' has {}, but the model's ids end at {}",
                     std::ranges::max(stops), config.architecture.vocabulary - 1);
  }
  if (stops.empty()) {
    stops = vocabulary.special.stops;
    const auto end = std::ranges::find(vocabulary.tokens, Trim(style.ends.back()));
    const int64_t id = end - vocabulary.tokens.begin();
    if (end != vocabulary.tokens.end() && !end->empty() && std::ranges::count(stops, id) == 0)
      stops.push_back(id);
  }

  using Json = nlohmann::ordered_json;
  Json prefix = vocabulary.prefix.empty() ? Json() : Json(vocabulary.prefix);
  if (prefix.is_null() && vocabulary.special.bos && jinja.contains("bos_token")) {
    prefix = Json::array({*vocabulary.special.bos});
  }
  Json roles = {{"user", style.user}, {"assistant", style.assistant}};
  if (!style.tool.empty()) roles["tool"] = style.tool;
  std::string system = keys.has_system_message()
                           ? keys.system_message()
                           : OwnSystemMessage(jinja).value_or(style.system_message);
  if (style.inside_turn && style.after_system.empty() && !system.empty()) system += "\n\n";
  return {{"name", name},
          {"system_template", style.before_system + "{system_message}" + style.after_system},
          {"system_message", system},
          {"system_prefix_token_ids", prefix},
          {"add_role_after_system_message", !style.inside_turn},
          {"roles", roles},
          {"role_templates",
           {{"user", "{user_message}"},
            {"assistant", "{assistant_message}"},
            {"tool", "{tool_message}"}}},
          {"messages", Json::array()},
          {"seps", style.ends},
          {"role_content_sep", style.after_role},
          {"role_empty_sep", style.opening},
          {"stop_str", Json::array()},
          {"stop_token_ids", stops},
          {"strip_reasoning_in_history", name == "qwen3"},
          {"function_string", ""},
          {"use_function_calling", false}};
}

}  // namespace quarry::mlc
