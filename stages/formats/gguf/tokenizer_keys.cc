#include "stages/formats/gguf/tokenizer_keys.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/error.h"

namespace quarry::gguf {
namespace {

using nlohmann::json;

constexpr const char* kSpaceMark = "▁";

enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

[[noreturn]] void Refuse(std::string_view what, const json& section) {
  constexpr size_t kShown = 300;
  throw InputError(
      "format gguf cannot hold this tokenizer, because llama.cpp has none with {}{}; use another "
      "format",
      what, section.is_null() ? "" : " " + section.dump(-1, ' ', true).substr(0, kShown));
}

// Null if there is none.
json At(const json& object, const char* key) {
  return object.is_object() ? object.value(key, json()) : json();
}

// A file cannot carry a pattern, but only name one of those that llama.cpp has.
std::string SplitterFor(const json& pattern, bool ignores_merges) {
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string signs = R"(| ?[^\s\p{L}\p{N}]+)";
  const auto by_letters = [&](const char* digits) {
    return endings + "|" + lead + R"(\p{L}+|)" + digits + signs + R"([\r\n]*)" + spaces;
  };
  const auto by_case = [&](const std::string& after, const char* digits) {
    const std::string upper = lead + R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return std::format("{0}*{1}+{2}|{0}+{1}*{2}|", upper, lower, after) + digits + signs +
           R"([\r\n/]*)" + spaces;
  };
  if (pattern == by_letters(R"(\p{N}{1,3})")) return ignores_merges ? "llama-bpe" : "dbrx";
  if (pattern == by_case("", R"(\p{N})")) return "tekken";
  if (pattern == by_case(endings + "?", R"(\p{N}{1,3})")) return "gpt-4o";
  if (pattern == by_letters(R"(\p{N})")) return "qwen2";
  const std::string with_marks = R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)";
  return pattern == endings + "|" + lead + with_marks + spaces ? "qwen35" : "";
}

// Empty if llama.cpp has no such rule. The last step is the byte-level one.
std::string ByteLevelSplitter(const std::vector<json>& steps, bool ignores_merges) {
  if (At(steps.back(), "add_prefix_space") != false || steps.size() > 2) return "";
  const json& first = steps.front();
  if (At(steps.back(), "use_regex") != false) {
    if (steps.size() == 1) return "gpt-2";
    return At(first, "type") == "Digits" && At(first, "individual_digits") == true ? "smollm" : "";
  }
  // These patterns match all of any text, so dropping what they miss drops nothing.
  const bool keeps = At(first, "behavior") == "Isolated" ||
                     (At(first, "behavior") == "Removed" && At(first, "invert") == true);
  return keeps ? SplitterFor(At(At(first, "pattern"), "Regex"), ignores_merges) : "";
}

std::string ByteToken(int byte) { return std::format("<0x{:02X}>", byte); }

// llama.cpp throws on a text with a byte that it cannot spell.
void RequireBytes(const Vocabulary& vocabulary) {
  std::set<std::string_view> known;
  for (const std::string& token : vocabulary.tokens) {
    if (token.size() == 1 || token.starts_with("<0x")) known.insert(token);
  }
  constexpr int kPastUtf8 = 0xF5;
  for (int byte = 0; byte < kPastUtf8; ++byte) {
    if (known.contains(ByteToken(byte)) || known.contains(std::string(1, static_cast<char>(byte))))
      continue;
    Refuse("no token for the byte", ByteToken(byte));
  }
}

TokenizerKind ClassifySentencePiece(const Vocabulary& vocabulary) {
  TokenizerKind kind;
  bool marks = false;
  for (const char* section : {"normalizer", "pre_tokenizer"}) {
    for (const json& step : vocabulary.Steps(section)) {
      const json type = At(step, "type");
      const bool at_spaces = At(At(step, "pattern"), "String") == " ";
      if (type == "Prepend" && At(step, "prepend") == kSpaceMark) {
        kind.prepends_space = true;
      } else if (type == "Replace" && at_spaces && At(step, "content") == kSpaceMark) {
        marks = true;
      } else if (type == "Metaspace" && At(step, "replacement") == kSpaceMark) {
        marks = true;
        kind.prepends_space |=
            At(step, "prepend_scheme") != "never" && At(step, "add_prefix_space") != false;
      } else if (type != "Split" || !at_spaces || !marks) {
        // Once spaces are marks, there are none to split at.
        Refuse(std::format("the {}", section), step);
      }
    }
  }
  if (!marks) Refuse("neither bytes nor marked spaces", {});
  RequireBytes(vocabulary);
  return kind;
}

std::string Padding(int64_t id) { return std::format("[PAD{}]", id); }

// The tokens as llama.cpp needs them: one for each row, all different.
class TokenList {
 public:
  TokenList(const Vocabulary& vocabulary, int64_t rows)
      : texts_(vocabulary.tokens), types_(rows, kNormal) {
    texts_.resize(rows);
    ids_.reserve(rows);
    // Of two alike, the later is the added one, which texts get.
    for (int64_t id = rows - 1; id >= 0; --id) {
      std::string& text = texts_[id];
      if (!text.empty() && !text.contains('\0') && ids_.emplace(text, id).second) continue;
      text = Padding(id);
      types_[id] = kUnused;
    }
  }

  const std::vector<std::string>& texts() const { return texts_; }
  const std::vector<int32_t>& types() const { return types_; }

  std::optional<int64_t> Find(const std::string& text) const {
    const auto found = ids_.find(text);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  void SetType(const std::string& text, TokenType type) {
    if (const std::optional<int64_t> id = Find(text)) types_[*id] = type;
  }

 private:
  std::vector<std::string> texts_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string_view, int64_t> ids_;
};

// llama.cpp joins the pair that makes the token with the highest score.
std::vector<float> Scores(const Vocabulary& vocabulary, const TokenList& tokens) {
  std::vector<float> scores(tokens.texts().size(), -1e9F);
  float score = 0;
  for (const auto& [left, right] : vocabulary.merges) {
    if (const auto id = tokens.Find(left + right)) scores[*id] = std::max(scores[*id], score);
    --score;
  }
  return scores;
}

void SetSpecialTokens(const Vocabulary& vocabulary, int64_t rows, Header& header) {
  const SpecialTokens& special = vocabulary.special;
  const auto set = [&](const char* name, std::optional<int64_t> id) {
    if (id && *id < rows) header.SetCount(std::format("tokenizer.ggml.{}_token_id", name), *id);
  };
  const int64_t eos = special.eos.value_or(special.stops.front());
  set("bos", vocabulary.prefix.empty() ? special.bos.value_or(eos) : vocabulary.prefix.front());
  set("eos", eos);
  set("padding", special.pad);
  // A file has room for three stops. llama.cpp knows the usual ones by their text, too.
  std::vector<int64_t> others = special.stops;
  std::erase(others, eos);
  if (!others.empty()) set("eot", others.front());
  if (others.size() > 1) set("eom", others.back());
  header.SetFlag("tokenizer.ggml.add_bos_token", !vocabulary.prefix.empty());
  header.SetFlag("tokenizer.ggml.add_eos_token", false);
}

}  // namespace

TokenizerKind Classify(const Vocabulary& vocabulary) {
  const json& model = vocabulary.rules["model"];
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const json own = At(model, key); !own.is_null() && own != json(""))
      Refuse(std::format("the {}", key), own);
  }
  if (vocabulary.prefix.size() > 1)
    Refuse("more than one token before each text:", vocabulary.prefix);
  const std::vector<json> steps = vocabulary.Steps("pre_tokenizer");
  if (steps.empty() || At(steps.back(), "type") != "ByteLevel")
    return ClassifySentencePiece(vocabulary);

  for (const json& step : vocabulary.Steps("normalizer")) {
    // Nearly all text is in that form already.
    if (At(step, "type") != "NFC") Refuse("the normalizer", step);
  }
  TokenizerKind kind{ByteLevelSplitter(steps, At(model, "ignore_merges") == true)};
  if (kind.splitter.empty()) Refuse("the pre_tokenizer", steps);
  return kind;
}

void SetTokenizerKeys(const SideFiles& files, int64_t rows, Header& header) {
  const Vocabulary vocabulary = ReadVocabulary(files, rows);
  const TokenizerKind kind = Classify(vocabulary);
  const bool by_scores = kind.splitter.empty();
  TokenList tokens(vocabulary, rows);
  bool strips = false;
  for (const json& added : vocabulary.rules["added_tokens"]) {
    const std::string text = added["content"];
    strips |= At(added, "rstrip") == true && text == "<|end|>";
    // Only in a normal token is the mark shown as a space.
    const bool marked = by_scores && text.contains(kSpaceMark);
    tokens.SetType(text, At(added, "special") == true ? kControl : marked ? kNormal : kUserDefined);
  }
  header.SetText("tokenizer.ggml.model", by_scores ? "llama" : "gpt2");
  header.SetText("tokenizer.ggml.pre", by_scores ? "default" : kind.splitter);
  if (by_scores) {
    for (int byte = 0; byte < 256; ++byte) tokens.SetType(ByteToken(byte), kByte);
    header.SetList("tokenizer.ggml.scores", Scores(vocabulary, tokens));
    header.SetFlag("tokenizer.ggml.add_space_prefix", kind.prepends_space);
  } else {
    std::vector<std::string> merges;
    merges.reserve(vocabulary.merges.size());
    for (const auto& [left, right] : vocabulary.merges)
      merges.push_back(std::format("{} {}", left, right));
    header.SetList("tokenizer.ggml.merges", merges);
  }
  if (const json unknown = At(vocabulary.rules["model"], "unk_token"); unknown.is_string()) {
    tokens.SetType(unknown, kUnknown);
    if (const auto id = tokens.Find(unknown))
      header.SetCount("tokenizer.ggml.unknown_token_id", *id);
  }
  header.SetList("tokenizer.ggml.tokens", tokens.texts());
  header.SetList("tokenizer.ggml.token_type", tokens.types());
  SetSpecialTokens(vocabulary, rows, header);
  // Only by this name does llama.cpp know that Phi-3's special tokens swallow the space after them.
  const auto has = [&](const char* text) { return tokens.Find(text).has_value(); };
  if (strips && std::ranges::all_of(std::array{"<unk>", "<s>", "</s>", "<|endoftext|>"}, has)) {
    header.SetText("general.name", "Phi3");
  }
  if (const std::string chat = ReadChatTemplate(files); !chat.empty()) {
    header.SetText("tokenizer.chat_template", chat);
  }
}

uint64_t TokenizerBytes(const Vocabulary& vocabulary, int64_t rows) {
  constexpr uint64_t kLength = sizeof(uint64_t);
  uint64_t bytes = rows * (kLength + sizeof(TokenType)) +
                   (rows - vocabulary.tokens.size()) * Padding(rows).size();
  for (const std::string& token : vocabulary.tokens) bytes += token.size();
  if (Classify(vocabulary).splitter.empty()) return bytes + rows * sizeof(float);
  for (const auto& [left, right] : vocabulary.merges)
    bytes += kLength + left.size() + 1 + right.size();
  return bytes;
}

}  // namespace quarry::gguf
