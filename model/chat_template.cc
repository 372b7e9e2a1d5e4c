#include "model/chat_template.h"

#include <ctime>
#include <iomanip>
#include <sstream>

#include "base/error.h"
#include "model/tokenizer/tokenizer.h"

namespace quarry {
namespace {

using jinja::Arguments;
using jinja::Value;

// What a template that asks for today's date is told, so that its text stays the same.
constexpr const char* kDate = "2025-01-01";

std::string Source(const SideFiles& files) {
  std::string source = ReadChatTemplate(files);
  if (source.empty()) {
    throw InputError(
        "the data has chats, but the model has no chat template; add chat_template.jinja to it, or "
        "use data with 'text'");
  }
  if (ValidUtf8Length(source) < source.size())
    throw InputError("chat_template.jinja is not UTF-8 text; save it as UTF-8");
  return source;
}

std::string FormatDate(const std::string& format) {
  std::tm date{};
  strptime(kDate, "%F", &date);
  std::ostringstream text;
  text << std::put_time(&date, format.c_str());
  return text.str();
}

}  // namespace

ChatTemplate::ChatTemplate(const SideFiles& files) : source_(Source(files)), template_(source_) {
  const nlohmann::json config = ReadJson(files, "tokenizer_config.json");
  std::vector<nlohmann::json> sources = {config.value("extra_special_tokens", nlohmann::json()),
                                         config};
  // transformers reads the older file only if the config is of the older kind.
  if (!config.contains("added_tokens_decoder"))
    sources.push_back(ReadJson(files, "special_tokens_map.json"));
  for (const nlohmann::json& source : sources) {
    for (const auto& [name, token] : source.items()) {
      const nlohmann::json text = token.is_object() ? token.value("content", token) : token;
      if (name.ends_with("_token") && text.is_string())
        jinja::Set(special_tokens_, name, text.get<std::string>());
    }
  }
  // transformers may have a default for the tokenizer's class.
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token"}) {
    if (source_.contains(name) && !config.contains(name) &&
        jinja::Find(special_tokens_, name) == nullptr) {
      notes_.insert(std::format(
          "the chat template mentions '{}', which tokenizer_config.json lacks; it is left out",
          name));
    }
  }
}

ChatTemplate::Chat ChatTemplate::Render(const nlohmann::ordered_json& messages,
                                        const nlohmann::ordered_json& tools) const {
  Chat chat{.notes = notes_};
  const jinja::Function refuse = [](const Arguments& arguments) -> Value {
    throw jinja::Refusal(arguments.Bind({{"message", {}}})[0].Str());
  };
  const jinja::Function today = [&](const Arguments& arguments) -> Value {
    chat.notes.insert(
        std::format("the chat template asks for today's date, and is told {}", kDate));
    return FormatDate(arguments.Bind({{"format", {}}})[0].Text());
  };
  jinja::Dict variables = {{"messages", Value::FromJson(messages)},
                           {"tools", Value::FromJson(tools)},
                           {"documents", nullptr},
                           {"add_generation_prompt", false},
                           {"raise_exception", refuse},
                           {"strftime_now", today}};
  variables.insert(variables.end(), special_tokens_.begin(), special_tokens_.end());
  chat.text = template_.Render(variables);
  return chat;
}

}  // namespace quarry
