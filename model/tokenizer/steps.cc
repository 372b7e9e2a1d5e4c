#include "model/tokenizer/steps.h"

#include <utf8proc.h>

#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "model/tokenizer/regex.h"

namespace quarry {
namespace {

using nlohmann::json;
using Words = std::vector<std::string>;

Regex Pattern(const json& section) {
  const json& pattern = section.at("pattern");
  if (pattern.contains("Regex")) return Regex(pattern["Regex"].get<std::string>());
  return Regex::Literal(pattern.at("String").get<std::string>());
}

std::string ReplaceAll(std::string_view text, const Regex& pattern, std::string_view content) {
  std::string result;
  for (const Regex::Piece& piece : pattern.Split(text)) {
    result += piece.matched ? content : piece.text;
  }
  return result;
}

std::string Compose(const std::string& text, int options) {
  utf8proc_uint8_t* output = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &output,
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE | options));
  if (size < 0) throw std::runtime_error(utf8proc_errmsg(size));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(output, std::free);
  return {output, output + size};
}

// With `invert`, the delimiters are what lies between the matches.
PreTokenizer Splitter(const Regex& pattern, const std::string& behavior, bool invert = false) {
  const bool backward = behavior == "MergedWithPrevious";
  const bool forward = behavior == "MergedWithNext";
  const bool removed = behavior == "Removed";
  if (!backward && !forward && !removed && behavior != "Isolated") {
    throw InputError("tokenizer.json splits with behavior '{}', which is not implemented",
                     behavior);
  }
  return [=](const std::string& text, bool /*first*/, Words& words) {
    std::optional<bool> after_match;
    for (const auto& [piece, found] : pattern.Split(text)) {
      const bool matched = found != invert;
      if ((backward && matched && after_match == false) ||
          (forward && !matched && after_match == true)) {
        words.back() += piece;
      } else if (!(removed && matched)) {
        words.emplace_back(piece);
      }
      after_match = matched;
    }
  };
}

void KeepWhole(std::string text, bool /*first*/, Words& words) { words.push_back(std::move(text)); }

// Each byte as the visible character that byte-level vocabularies spell it with.
std::array<std::string, 256> ByteSpellings() {
  std::array<std::string, 256> spellings;
  int spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    std::array<utf8proc_uint8_t, 4> units{};
    const auto size = utf8proc_encode_char(visible ? byte : spare++, units.data());
    spellings[byte].assign(units.begin(), units.begin() + size);
  }
  return spellings;
}

PreTokenizer ByteLevel(const json& section) {
  const PreTokenizer split =
      section.value("use_regex", true)
          ? Splitter(Regex(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)"
                           R"(|\s+(?!\S)|\s+)"),
                     "Isolated")
          : KeepWhole;
  const bool prefix_space = section.value("add_prefix_space", true);
  return [=](std::string text, bool first, Words& words) {
    static const std::array<std::string, 256> kSpellings = ByteSpellings();
    if (prefix_space && !text.starts_with(' ')) text.insert(0, " ");
    const size_t start = words.size();
    split(std::move(text), first, words);
    for (size_t i = start; i < words.size(); ++i) {
      std::string spelt;
      for (const unsigned char byte : words[i]) spelt += kSpellings[byte];
      words[i] = std::move(spelt);
    }
  };
}

PreTokenizer Metaspace(const json& section) {
  const std::string mark = section.at("replacement");
  const std::string scheme =
      section.value("prepend_scheme", section.value("add_prefix_space", true) ? "always" : "never");
  const PreTokenizer split =
      section.value("split", true) ? Splitter(Regex::Literal(mark), "MergedWithNext") : KeepWhole;
  return [=, space = Regex(" ")](const std::string& text, bool first, Words& words) {
    std::string marked = ReplaceAll(text, space, mark);
    const bool prepend = scheme == "always" || (scheme == "first" && first);
    if (prepend && !marked.starts_with(mark)) marked.insert(0, mark);
    split(std::move(marked), first, words);
  };
}

PreTokenizer Chain(const PreTokenizer& before, const PreTokenizer& after) {
  return [=](std::string text, bool first, Words& words) {
    Words parts;
    before(std::move(text), first, parts);
    for (std::string& part : parts) after(std::move(part), std::exchange(first, false), words);
  };
}

}  // namespace

Normalizer MakeNormalizer(const json& section) {
  if (section.is_null()) return std::identity();
  const std::string type = section.at("type");
  if (type == "Sequence") {
    std::vector<Normalizer> steps;
    for (const json& step : section.at("normalizers")) steps.push_back(MakeNormalizer(step));
    return [=](std::string text) {
      for (const Normalizer& step : steps) text = step(std::move(text));
      return text;
    };
  }
  if (type == "NFC" || type == "NFKC") {
    const int options = type == "NFKC" ? UTF8PROC_COMPAT : 0;
    return [=](const std::string& text) { return Compose(text, options); };
  }
  if (type == "Prepend") {
    const std::string prefix = section.at("prepend");
    return [=](const std::string& text) { return text.empty() ? text : prefix + text; };
  }
  if (type == "Replace") {
    const std::string content = section.at("content");
    return [=, pattern = Pattern(section)](const std::string& text) {
      return ReplaceAll(text, pattern, content);
    };
  }
  throw InputError("tokenizer.json has the normalizer '{}', which is not implemented", type);
}

PreTokenizer MakePreTokenizer(const json& section) {
  if (section.is_null()) return KeepWhole;
  const std::string type = section.at("type");
  if (type == "Sequence") {
    PreTokenizer chain = KeepWhole;
    for (const json& step : section.at("pretokenizers")) {
      chain = Chain(chain, MakePreTokenizer(step));
    }
    return chain;
  }
  if (type == "Split") {
    return Splitter(Pattern(section), section.at("behavior"), section.value("invert", false));
  }
  if (type == "Digits") {
    const bool individual = section.value("individual_digits", false);
    return Splitter(Regex(individual ? R"(\p{N})" : R"(\p{N}+)"), "Isolated");
  }
  if (type == "ByteLevel") return ByteLevel(section);
  if (type == "Metaspace") return Metaspace(section);
  throw InputError("tokenizer.json has the pre-tokenizer {}, which is not implemented",
                   section.dump());
}

}  // namespace quarry
