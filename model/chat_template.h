#pragma once

#include <set>
#include <string>

#include "model/chat.h"
#include "model/jinja/template.h"

namespace quarry {

// Writes chats as transformers' apply_chat_template does, by running the model's own template.
class ChatTemplate {
 public:
  // An InputError if the model has no template, or one that cannot be followed.
  explicit ChatTemplate(const SideFiles& files);

  struct Chat {
    // With any BOS token that the model expects.
    std::string text;
    // Why transformers could give another text.
    std::set<std::string> notes;
  };
  // `tools` may be null. A jinja::Refusal if the template does not accept this chat.
  Chat Render(const nlohmann::ordered_json& messages, const nlohmann::ordered_json& tools) const;

 private:
  std::string source_;
  jinja::Template template_;
  // By such names as `bos_token`.
  jinja::Dict special_tokens_;
  std::set<std::string> notes_;
};

}  // namespace quarry
