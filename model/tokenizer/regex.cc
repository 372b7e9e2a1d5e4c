#include "model/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cctype>
#include <stdexcept>

#include "base/error.h"

namespace quarry {
namespace {

// PCRE2's \s also takes U+180E, which Unicode and Oniguruma no longer count as white space.
std::string WithUnicodeSpaces(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    result += pattern[i];
    if (pattern[i] != '\\' || i + 1 == pattern.size()) continue;
    const char escaped = pattern[++i];
    if (escaped == 's') {
      result += "p{White_Space}";
    } else if (escaped == 'S') {
      result += "P{White_Space}";
    } else {
      result += escaped;
    }
  }
  return result;
}

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string source = WithUnicodeSpaces(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(Units(source), source.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error,
                    &offset, nullptr);
  if (code == nullptr) throw InputError("tokenizer.json has an unreadable pattern: {}", pattern);
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

Regex Regex::Literal(std::string_view text) {
  std::string pattern;
  for (const unsigned char c : text) {
    if (std::ispunct(c) != 0) pattern += '\\';
    pattern += static_cast<char>(c);
  }
  return Regex(pattern);
}

std::vector<Regex::Piece> Regex::Split(std::string_view text) const {
  const auto* code = static_cast<const pcre2_code*>(code_.get());
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::vector<Piece> pieces;
  size_t done = 0;
  while (done < text.size()) {
    const int status = pcre2_match(code, Units(text), text.size(), done,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) throw std::runtime_error(std::format("PCRE2 failed with code {}", status));
    const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
    if (range[0] > done) pieces.push_back({text.substr(done, range[0] - done), false});
    pieces.push_back({text.substr(range[0], range[1] - range[0]), true});
    done = range[1];
  }
  if (done < text.size()) pieces.push_back({text.substr(done), false});
  return pieces;
}

}  // namespace quarry
