#include "model/chat.h"

#include <algorithm>

#include "base/error.h"
#include "base/json_depth.h"

namespace quarry {
namespace {

using nlohmann::json;

// Configs list these as stops too rarely, and a chat then runs on past its answer.
constexpr std::array kTurnEnds = {"<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"};

// By their text, which is a JSON string.
std::map<json, int64_t> AddedIds(const json& added_tokens) {
  std::map<json, int64_t> ids;
  for (const json& token : added_tokens) {
    if (!token.contains("content") || !token.value("id", json()).is_number_unsigned()) {
      throw InputError(
          "tokenizer.json has an added token without 'id' or 'content'; restore it from the "
          "original model");
    }
    ids[token["content"]] = token["id"];
  }
  return ids;
}

// From the first config that has any.
std::vector<int64_t> Ids(const std::vector<json>& configs, const char* key) {
  std::vector<int64_t> ids;
  for (const json& config : configs) {
    if (!ids.empty() || !config.contains(key)) continue;
    // One id is a range of itself.
    for (const json& id : config[key]) {
      if (id.is_number_unsigned()) ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace

json ReadJson(const SideFiles& files, const std::string& name,
              const json::parser_callback_t& keeps) {
  const auto found = files.find(name);
  if (found == files.end()) return json::object();
  RequireShallowJson(found->second, name);
  json parsed = json::parse(found->second, keeps, /*allow_exceptions=*/false);
  if (!parsed.is_object()) {
    throw InputError("{} is not a JSON object; restore it from the original model", name);
  }
  return parsed;
}

json DefaultTemplate(const json& given) {
  if (!given.is_array()) return given.is_object() ? given.value("default", json()) : given;
  const auto found = std::ranges::find_if(
      given, [](const json& own) { return own.contains("name") && own["name"] == "default"; });
  return found == given.end() ? json() : found->value("template", json());
}

std::string ReadChatTemplate(const SideFiles& files) {
  if (const auto own = files.find("chat_template.jinja"); own != files.end()) return own->second;
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    const json chosen = DefaultTemplate(ReadJson(files, name).value("chat_template", json()));
    if (chosen.is_string()) return chosen;
  }
  return "";
}

SpecialTokens ReadSpecialTokens(const SideFiles& files) {
  const auto is_small = [](int depth, json::parse_event_t event, const json& key) {
    return depth != 1 || event != json::parse_event_t::key || key == "added_tokens";
  };
  return ReadSpecialTokens(
      files, ReadJson(files, "tokenizer.json", is_small).value("added_tokens", json()));
}

SpecialTokens ReadSpecialTokens(const SideFiles& files, const json& added_tokens) {
  const json config = ReadJson(files, "config.json");
  const std::vector<json> configs = {ReadJson(files, "generation_config.json"), config,
                                     config.value("text_config", json())};
  const json tokenizer = ReadJson(files, "tokenizer_config.json");
  const std::map<json, int64_t> added = AddedIds(added_tokens);
  const auto named = [&](const char* key) -> std::optional<int64_t> {
    const json token = tokenizer.value(key, json());
    const auto found = added.find(token.is_object() ? token.value("content", json()) : token);
    return found == added.end() ? std::nullopt : std::optional(found->second);
  };
  const auto first = [&](const char* id_key, const char* token_key) {
    const std::vector<int64_t> ids = Ids(configs, id_key);
    return ids.empty() ? named(token_key) : ids.front();
  };

  SpecialTokens tokens{first("bos_token_id", "bos_token"), first("pad_token_id", "pad_token"),
                       named("eos_token"), Ids(configs, "eos_token_id")};
  const auto stop_at = [&](int64_t id) {
    if (std::ranges::count(tokens.stops, id) == 0) tokens.stops.insert(tokens.stops.begin(), id);
  };
  if (tokens.eos) stop_at(*tokens.eos);

  std::string templates = tokenizer.value("chat_template", json()).dump();
  for (const auto& [name, content] : files) {
    if (name.starts_with("chat_template.")) templates += content;
  }
  for (const char* end : kTurnEnds) {
    if (added.contains(end) && templates.contains(end)) stop_at(added.at(end));
  }
  if (tokens.stops.empty()) {
    throw InputError(
        "the model has no token to stop at; set 'eos_token_id' in its config.json or "
        "generation_config.json");
  }
  return tokens;
}

}  // namespace quarry
