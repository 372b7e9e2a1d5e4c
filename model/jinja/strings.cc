#include "model/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <format>

#include "model/jinja/value.h"

namespace quarry::jinja {
namespace {

bool Continues(char byte) { return (byte & 0xC0) == 0x80; }

std::string_view First(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && Continues(text[size])) ++size;
  return text.substr(0, size);
}

std::string_view Last(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && Continues(text[start])) --start;
  return text.substr(start);
}

int32_t CodeOf(std::string_view character) {
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), std::ssize(character),
                   &code);
  return code;
}

bool IsSpace(std::string_view character) {
  const utf8proc_property_t& own = *utf8proc_get_property(CodeOf(character));
  return own.category == UTF8PROC_CATEGORY_ZS || own.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         own.bidi_class == UTF8PROC_BIDI_CLASS_B || own.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool IsPrintable(int32_t code) {
  const std::string_view category = utf8proc_category_string(code);
  return code == ' ' || (category[0] != 'C' && category[0] != 'Z');
}

}  // namespace

std::vector<std::string_view> Characters(std::string_view text) {
  std::vector<std::string_view> characters;
  while (!text.empty()) text.remove_prefix(characters.emplace_back(First(text)).size());
  return characters;
}

std::string_view Strip(std::string_view text, bool start, bool end,
                       const std::optional<std::string>& characters) {
  const auto goes = [&](std::string_view one) {
    return characters ? characters->contains(one) : IsSpace(one);
  };
  while (start && !text.empty() && goes(First(text))) text.remove_prefix(First(text).size());
  while (end && !text.empty() && goes(Last(text))) text.remove_suffix(Last(text).size());
  return text;
}

std::vector<std::string> Split(std::string_view text, const std::optional<std::string>& separator,
                               int64_t limit) {
  if (separator && separator->empty()) Unsupported("an empty separator");
  std::vector<std::string> parts;
  for (;; --limit) {
    size_t end = 0;
    if (separator) {
      end = text.find(*separator);
    } else {
      text = Strip(text, /*start=*/true, /*end=*/false);
      if (text.empty()) return parts;
      while (end < text.size() && !IsSpace(First(text.substr(end))))
        end += First(text.substr(end)).size();
    }
    if (limit == 0 || end >= text.size()) break;
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + (separator ? separator->size() : 0));
  }
  parts.emplace_back(text);
  return parts;
}

std::string Quote(std::string_view text) {
  const auto has = [&](char c) { return text.contains(c); };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  std::string quoted(1, quote);
  for (const std::string_view character : Characters(text)) {
    const int32_t code = CodeOf(character);
    if (code == quote || code == '\\') quoted += '\\';
    if (IsPrintable(code)) {
      quoted += character;
    } else if (code == '\n' || code == '\r' || code == '\t') {
      quoted += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else {
      quoted += code < 0x100     ? std::format("\\x{:02x}", code)
                : code < 0x10000 ? std::format("\\u{:04x}", code)
                                 : std::format("\\U{:08x}", code);
    }
  }
  return quoted + quote;
}

std::string Unescape(std::string_view text) {
  constexpr std::string_view kNames = "\\'\"abfnrtv";
  constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\\') {
      plain += text[i];
      continue;
    }
    const char name = text.at(++i);
    if (const size_t digits = name == 'x' ? 2 : name == 'u' ? 4 : name == 'U' ? 8 : 0; digits > 0) {
      const std::string_view hex = text.substr(i + 1, digits);
      int32_t code = -1;
      if (std::from_chars(hex.begin(), hex.end(), code, 16).ptr - hex.begin() != std::ssize(hex) ||
          hex.size() < digits || !utf8proc_codepoint_valid(code)) {
        Unsupported("an escape that names no character");
      }
      std::array<uint8_t, 4> bytes{};
      plain.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
      i += digits;
    } else if (const size_t known = kNames.find(name); known != std::string::npos) {
      plain += kMeanings[known];
    } else if ((name >= '0' && name <= '7') || name == 'N' || (name & 0x80) != 0) {
      Unsupported("an octal or named escape");
    } else if (name != '\n') {
      plain += {'\\', name};
    }
  }
  return plain;
}

}  // namespace quarry::jinja
