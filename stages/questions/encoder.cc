#include "stages/questions/encoder.h"

#include <algorithm>

#include "base/error.h"
#include "hub/digest_memo.h"

namespace quarry {

Encoder::Encoder(const proto::Wording& wording)
    : tokenizer_(ReadFile(CheckedPath(wording.tokenizer()))),
      vocabulary_(wording.vocabulary()),
      context_(wording.context()) {}

std::vector<int32_t> Encoder::Encode(std::string_view text) const {
  std::vector<int32_t> ids = tokenizer_.Encode(text);
  const std::vector<int32_t>& prefix = tokenizer_.prefix();
  if (std::ranges::mismatch(prefix, ids).in1 != prefix.end()) {
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
  }
  if (!ids.empty() && std::ranges::max(ids) >= vocabulary_) {
    throw InputError(
        "tokenizer.json gives token {}, but the model has only {}; use the model's own tokenizer",
        std::ranges::max(ids), vocabulary_);
  }
  return ids;
}

EncodedQuestion Encoder::Encode(const Question& question, const std::string& place) const {
  // White space at the prompt's end belongs to the first word of a choice.
  const std::string_view stem = StripEnd(question.prompt);
  const std::vector<int32_t> prompt = Encode(stem);
  if (stem.empty() || prompt.empty()) throw InputError("{}: the question is empty", place);

  EncodedQuestion encoded{.right = static_cast<int32_t>(question.right)};
  for (const std::string& choice : question.choices) {
    const std::vector<int32_t> whole = Encode(question.prompt + " " + choice);
    const int64_t own = std::ssize(whole) - std::ssize(prompt);
    if (own < 1 || own > context_) {
      throw InputError("{}: choice {} has {} tokens, but must have from 1 to this model's {}",
                       place, encoded.choices.size() + 1, std::max<int64_t>(own, 0), context_);
    }
    // The model does not read the last token.
    const int64_t kept = std::min(std::ssize(prompt), context_ + 1 - own);
    std::vector<int32_t> tokens(prompt.end() - kept, prompt.end());
    tokens.insert(tokens.end(), whole.end() - own, whole.end());
    const auto begins_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    encoded.choices.push_back(
        {std::move(tokens), static_cast<int32_t>(own),
         static_cast<int32_t>(std::ranges::count_if(choice, begins_character))});
  }
  return encoded;
}

}  // namespace quarry
