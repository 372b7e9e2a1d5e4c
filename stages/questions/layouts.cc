#include "stages/questions/layouts.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "model/tokenizer/tokenizer.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostChoices = 256;

// Calls `visit(code point, its offset, its bytes)` for each character of valid UTF-8.
template <typename Visit>
void ForEachCharacter(std::string_view text, const Visit& visit) {
  for (size_t at = 0; at < text.size();) {
    int32_t point = 0;
    const size_t size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]),
                                         static_cast<int64_t>(text.size() - at), &point);
    visit(point, at, size);
    at += size;
  }
}

// This and the next two do as Python's strings.
bool IsSpace(int32_t point) {
  const utf8proc_property_t& own = *utf8proc_get_property(point);
  return own.category == UTF8PROC_CATEGORY_ZS || own.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         own.bidi_class == UTF8PROC_BIDI_CLASS_B || own.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

std::string_view Strip(std::string_view text) {
  size_t start = 0;
  ForEachCharacter(text, [&](int32_t point, size_t at, size_t size) {
    if (at == start && IsSpace(point)) start += size;
  });
  return StripEnd(text.substr(start));
}

std::string Capitalize(std::string_view text) {
  std::string result;
  ForEachCharacter(text, [&](int32_t point, size_t at, size_t /*size*/) {
    std::array<uint8_t, 4> bytes{};
    const int32_t own = at == 0 ? utf8proc_totitle(point) : utf8proc_tolower(point);
    result.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(own, bytes.data()));
  });
  return result;
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

// HellaSwag's texts from wikiHow have tags such as [header].
std::string WithoutTags(std::string_view text) {
  std::string result;
  size_t open = std::string::npos;
  for (const char byte : Replace(Strip(text), " [title]", ". ")) {
    if (byte == '[' && open == std::string::npos) open = result.size();
    result += byte;
    if (byte == ']' && open != std::string::npos) result.resize(open);
    if (byte == ']' || byte == '\n') open = std::string::npos;
  }
  return Replace(result, "  ", " ");
}

class RowReader {
 public:
  RowReader(const Json& row, const std::string& place, const std::optional<Label>& label)
      : row_(row), place_(place), label_(label) {}

  Question Read() const {
    if (row_.contains("goal"))
      return Numbered(Asked(Text("goal")), {Text("sol1"), Text("sol2")}, "label");
    if (row_.contains("endings")) return ReadHellaSwag();
    if (row_.contains("question")) return ReadArc();
    if (row_.contains("query")) {
      const std::string query = Text("query");
      const bool is_open = query.starts_with("Question: ") && !StripEnd(query).ends_with("Answer:");
      return Numbered(is_open ? query + "\nAnswer:" : query, Texts(row_, "choices"), "gold");
    }
    throw InputError(
        "{} is no multiple-choice question: it has none of 'question' (as in ARC), 'goal' (PIQA), "
        "'endings' (HellaSwag) and 'query'",
        place_);
  }

 private:
  static std::string Asked(const std::string& question) {
    return "Question: " + question + "\nAnswer:";
  }

  Question ReadArc() const {
    const Json choices = row_.value("choices", Json());
    if (!choices.is_object()) {
      throw InputError("{}: beside 'question', 'choices' must have the lists 'text' and 'label'",
                       place_);
    }
    const std::vector<std::string> texts = Texts(choices, "text");
    const std::vector<std::string> keys = Texts(choices, "label");
    if (keys.size() != texts.size()) {
      throw InputError("{} has {} choices, but {} labels", place_, texts.size(), keys.size());
    }
    const auto [answer, place] = FindAnswer("answerKey");
    const auto right = std::ranges::find(keys, answer);
    if (right == keys.end()) {
      throw InputError("{}: the answer is '{:.40}', but must be one of {:.200}", place, answer,
                       Join(keys));
    }
    return {Asked(Text("question")), texts, right - keys.begin()};
  }

  Question ReadHellaSwag() const {
    std::vector<std::string> endings = Texts(row_, "endings");
    for (std::string& ending : endings) ending = WithoutTags(ending);
    const std::string start = Text("ctx_a") + " " + Capitalize(Text("ctx_b"));
    return Numbered(WithoutTags(Text("activity_label") + ": " + start), endings, "label");
  }

  Question Numbered(std::string prompt, std::vector<std::string> choices, const char* key) const {
    const auto [answer, place] = FindAnswer(key);
    const char* end = answer.data() + answer.size();
    int64_t right = -1;
    if (std::from_chars(answer.data(), end, right).ptr != end || right < 0 ||
        right >= std::ssize(choices)) {
      throw InputError("{}: the answer is '{:.40}', but must be a number from 0 to {}{}", place,
                       answer, choices.size() - 1,
                       answer.empty() || answer == "-1" ? "; use a split that has answers" : "");
    }
    return {std::move(prompt), std::move(choices), right};
  }

  Label FindAnswer(const char* key) const {
    if (label_) return *label_;
    const Json answer = row_.value(key, Json());
    if (answer.is_null()) {
      throw InputError("{} has no '{}'; add it, or name a file of answers as the task's 'labels'",
                       place_, key);
    }
    if (answer.is_string()) return {answer.get<std::string>(), place_};
    return {answer.is_primitive() ? answer.dump() : answer.type_name(), place_};
  }

  static bool IsText(const Json& value) {
    if (!value.is_string()) return false;
    const auto& text = value.get_ref<const std::string&>();
    return ValidUtf8Length(text) == text.size();
  }

  std::string Text(const char* key) const {
    const Json text = row_.value(key, Json());
    if (!IsText(text)) throw InputError("{}: '{}' must be text", place_, key);
    return text.get<std::string>();
  }

  std::vector<std::string> Texts(const Json& object, const char* key) const {
    const Json list = object.value(key, Json());
    if (!list.is_array() || list.size() < 2 || list.size() > kMostChoices ||
        !std::ranges::all_of(list, IsText)) {
      throw InputError("{}: '{}' must be a list of 2 to {} texts", place_, key, kMostChoices);
    }
    return list.get<std::vector<std::string>>();
  }

  const Json& row_;
  const std::string& place_;
  const std::optional<Label>& label_;
};

}  // namespace

Question ReadQuestion(const Json& row, const std::string& place,
                      const std::optional<Label>& label) {
  return RowReader(row, place, label).Read();
}

std::string_view StripEnd(std::string_view text) {
  size_t end = 0;
  ForEachCharacter(text, [&](int32_t point, size_t at, size_t size) {
    if (!IsSpace(point)) end = at + size;
  });
  return text.substr(0, end);
}

}  // namespace quarry
