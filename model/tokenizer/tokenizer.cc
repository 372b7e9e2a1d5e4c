#include "model/tokenizer/tokenizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_depth.h"
#include "model/tokenizer/bpe.h"
#include "model/tokenizer/regex.h"
#include "model/tokenizer/steps.h"
#include "model/tokenizer/vocabulary.h"

namespace quarry {
namespace {

using nlohmann::json;

// Tokens that are cut out of the text before anything else sees it.
class AddedTokens {
 public:
  // Those that match after normalizing, or those that match before it.
  AddedTokens(const json& tokens, bool normalized, const Normalizer& normalize) {
    for (const json& token : tokens) {
      if (token.value("normalized", false) != normalized) continue;
      std::string content = token.at("content");
      if (token.value("single_word", false)) {
        throw InputError("tokenizer.json sets 'single_word' on {}, which is not implemented",
                         content);
      }
      if (normalized) content = normalize(content);
      if (content.empty()) continue;
      by_first_byte_[content[0] & 0xFF].push_back(
          {content, token.at("id"), token.value("lstrip", false), token.value("rstrip", false)});
    }
    for (auto& list : by_first_byte_) {
      std::ranges::sort(list, std::greater(), [](const Token& t) { return t.content.size(); });
    }
  }

  // Appends the tokens' ids, and passes what lies between them to `gap(text, begins_the_text)`.
  template <typename Gap>
  void Cut(std::string_view text, std::vector<int32_t>& ids, const Gap& gap) const {
    size_t done = 0;
    bool strip_start = false;
    const auto flush = [&](size_t end, bool strip_end) {
      std::string_view between = text.substr(done, end - done);
      if (strip_start || strip_end) between = Strip(between, strip_start, strip_end);
      if (!between.empty()) gap(between, done == 0);
    };
    for (size_t i = 0; i < text.size();) {
      const Token* token = LongestAt(text.substr(i));
      if (token == nullptr) {
        ++i;
        continue;
      }
      flush(i, token->strips_left);
      ids.push_back(token->id);
      done = i += token->content.size();
      strip_start = token->strips_right;
    }
    flush(text.size(), false);
  }

 private:
  struct Token {
    std::string content;
    int32_t id;
    bool strips_left;
    bool strips_right;
  };

  const Token* LongestAt(std::string_view text) const {
    for (const Token& token : by_first_byte_[text[0] & 0xFF]) {
      if (text.starts_with(token.content)) return &token;
    }
    return nullptr;
  }

  static std::string_view Strip(std::string_view text, bool start, bool end) {
    static const Regex kSpace(R"(\s+)");
    const std::vector<Regex::Piece> pieces = kSpace.Split(text);
    if (pieces.empty()) return text;
    if (start && pieces.front().matched) text.remove_prefix(pieces.front().text.size());
    if (end && pieces.back().matched && !text.empty())
      text.remove_suffix(pieces.back().text.size());
    return text;
  }

  std::array<std::vector<Token>, 256> by_first_byte_;
};

const json& BpeSection(const json& file) {
  const std::string type = file.at("model").value("type", "BPE");
  if (type != "BPE") throw InputError("tokenizer.json has a {} model; only BPE is read", type);
  return file["model"];
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const json& file)
      : normalize(MakeNormalizer(file.value("normalizer", json()))),
        split(MakePreTokenizer(file.value("pre_tokenizer", json()))),
        raw_tokens(file.value("added_tokens", json::array()), false, normalize),
        normalized_tokens(file.value("added_tokens", json::array()), true, normalize),
        bpe(BpeSection(file)) {
    ReadPrefix(file.value("post_processor", json()), prefix);
  }

  Normalizer normalize;
  PreTokenizer split;
  AddedTokens raw_tokens;
  AddedTokens normalized_tokens;
  Bpe bpe;
  std::vector<int32_t> prefix;
};

Tokenizer::Tokenizer(std::string_view text) {
  RequireShallowJson(text, "tokenizer.json");
  try {
    parts_ = std::make_unique<Parts>(json::parse(text));
  } catch (const json::exception& error) {
    throw InputError("tokenizer.json is damaged ({}); download or copy it again", error.what());
  }
}

Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::Encode(std::string_view text) const {
  std::vector<int32_t> ids;
  parts_->raw_tokens.Cut(text, ids, [&](std::string_view raw, bool raw_first) {
    const std::string normalized = parts_->normalize(std::string(raw));
    parts_->normalized_tokens.Cut(normalized, ids, [&](std::string_view plain, bool first) {
      std::vector<std::string> words;
      parts_->split(std::string(plain), raw_first && first, words);
      for (const std::string& word : words) parts_->bpe.Encode(word, ids);
    });
  });
  return ids;
}

const std::vector<int32_t>& Tokenizer::prefix() const { return parts_->prefix; }

size_t ValidUtf8Length(std::string_view text) {
  const auto* units = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  utf8proc_ssize_t valid = 0;
  for (utf8proc_int32_t code = 0; valid < std::ssize(text);) {
    const utf8proc_ssize_t size = utf8proc_iterate(units + valid, std::ssize(text) - valid, &code);
    if (size < 0) break;
    valid += size;
  }
  return valid;
}

}  // namespace quarry
