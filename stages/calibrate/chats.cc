#include "stages/calibrate/chats.h"

#include "base/error.h"
#include "stages/source_tensors.h"

namespace quarry {

const ChatTemplate& Chats::Template(const std::string& place) {
  if (template_) return *template_;
  if (task_.expects_no_chats()) {
    throw InputError("{} is a chat, but none is in the file's first megabyte; move one there",
                     place);
  }
  return template_.emplace(ReadSideFiles(task_.chat_files()));
}

std::string Chats::Render(const Row& messages, const Row& tools, const std::string& place) {
  constexpr int64_t kPatience = 100;
  try {
    ChatTemplate::Chat chat = Template(place).Render(messages, tools);
    ++accepted_;
    notes_.merge(chat.notes);
    return std::move(chat.text);
  } catch (const jinja::Refusal& refusal) {
    if (refused_++ == 0) first_refusal_ = std::format("{}: {}", place, refusal.what());
    if (refused_ > accepted_ + kPatience) BlameRefusals();
    return "";
  }
}

std::string Chats::Refusals() const {
  return std::format("the model's chat template refuses {} of {} chats for {} (first {})", refused_,
                     refused_ + accepted_, task_.section(), first_refusal_);
}

void Chats::BlameRefusals() const {
  if (refused_ > 0) throw InputError("{}; mend them, or give other or more data", Refusals());
}

void Chats::AddNotes(Monitor& monitor) const {
  if (refused_ > 0) monitor.Note(Refusals() + "; they are left out");
  for (const std::string& note : notes_) monitor.Note(note);
}

}  // namespace quarry
