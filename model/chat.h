#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace quarry {

// A model folder's small files: name -> content.
using SideFiles = std::map<std::string, std::string>;

// Empty if the file is missing. An InputError if it is no JSON object. `keeps` may leave parts out.
nlohmann::json ReadJson(const SideFiles& files, const std::string& name,
                        const nlohmann::json::parser_callback_t& keeps = nullptr);

// From a config's `chat_template`, which may hold several by name. No string if there is none.
nlohmann::json DefaultTemplate(const nlohmann::json& given);

// The Jinja text that transformers would use for a chat. Empty if there is none.
std::string ReadChatTemplate(const SideFiles& files);

struct SpecialTokens {
  std::optional<int64_t> bos;
  std::optional<int64_t> pad;
  // What chat templates call `eos_token`.
  std::optional<int64_t> eos;
  // Those that end a turn of a chat, and then those that end a text. Never empty.
  std::vector<int64_t> stops;
};

// Gathers what the configs, the tokenizer and the chat template each know. A model with no token to
// stop at is an InputError.
SpecialTokens ReadSpecialTokens(const SideFiles& files);
// The same, given the `added_tokens` of tokenizer.json.
SpecialTokens ReadSpecialTokens(const SideFiles& files, const nlohmann::json& added_tokens);

}  // namespace quarry
