#include "model/jinja/tokens.h"

#include <algorithm>
#include <format>

#include "base/text.h"
#include "model/jinja/strings.h"
#include "model/jinja/value.h"

namespace quarry::jinja {
namespace {

// These keep the parser and the template within the stack.
constexpr size_t kLongestTag = 1000;
constexpr int kDeepestBrackets = 32;

bool IsDigitAt(std::string_view text, size_t i) {
  return i < text.size() && text[i] >= '0' && text[i] <= '9';
}

Token TakeFront(std::string_view& rest, Token::Kind kind, size_t size) {
  Token token{kind, std::string(rest.substr(0, size))};
  rest.remove_prefix(token.text.size());
  return token;
}

Token TakeNumber(std::string_view& rest, bool after_dot) {
  size_t size = 0;
  while (IsDigitAt(rest, size)) ++size;
  if (after_dot || !rest.substr(size).starts_with('.') || !IsDigitAt(rest, size + 1))
    return TakeFront(rest, Token::kInteger, size);
  for (++size; IsDigitAt(rest, size);) ++size;
  return TakeFront(rest, Token::kFloat, size);
}

Token TakeString(std::string_view& rest) {
  size_t end = 1;
  while (end < rest.size() && rest[end] != rest[0]) end += rest[end] == '\\' ? 2 : 1;
  if (end >= rest.size()) Unsupported("a string without an end");
  Token token{Token::kString, Unescape(rest.substr(1, end - 1))};
  rest.remove_prefix(end + 1);
  return token;
}

Token TakeToken(std::string_view& rest, bool after_dot) {
  if (IsDigitAt(rest, 0)) return TakeNumber(rest, after_dot);
  if (rest[0] == '"' || rest[0] == '\'') return TakeString(rest);
  const auto is_letter = [](char c) { return std::isalnum(c & 0xFF) != 0 || c == '_'; };
  if (is_letter(rest[0]))
    return TakeFront(rest, Token::kWord, std::ranges::find_if_not(rest, is_letter) - rest.begin());
  for (const std::string_view sign : {"==", "!=", "<=", ">=", "//", "**"}) {
    if (rest.starts_with(sign)) return TakeFront(rest, Token::kSign, 2);
  }
  return TakeFront(rest, Token::kSign, 1);
}

// Passes a tag's `end`, which is of the kind "%}", if that comes next.
bool TakeEnd(std::string_view& rest, std::string_view end) {
  const char control =
      rest.starts_with('-') || (rest.starts_with('+') && end != "}}") ? rest[0] : 0;
  if (!rest.substr(control == 0 ? 0 : 1).starts_with(end)) return false;
  rest.remove_prefix(control == 0 ? 2 : 3);
  if (control == '-') rest = Strip(rest, /*start=*/true, /*end=*/false);
  if (control == 0 && end != "}}" && rest.starts_with('\n')) rest.remove_prefix(1);
  return true;
}

void TakeTag(std::string_view& rest, char kind, std::vector<Token>& tokens) {
  if (kind == '#') {
    while (!TakeEnd(rest, "#}")) {
      if (rest.empty()) Unsupported("a comment without an end");
      rest.remove_prefix(1);
    }
    return;
  }
  const std::string end = kind == '{' ? "}}" : "%}";
  const size_t first = tokens.size();
  tokens.push_back({Token::kSign, {'{', kind}});
  for (int depth = 0;;) {
    rest = Strip(rest, /*start=*/true, /*end=*/false);
    if (rest.empty()) Unsupported("a tag without an end");
    if (depth == 0 && TakeEnd(rest, end)) break;
    if (std::string_view("([{").contains(rest[0])) ++depth;
    if (std::string_view(")]}").contains(rest[0])) --depth;
    tokens.push_back(TakeToken(rest, tokens.back().text == "."));
    if (depth > kDeepestBrackets || tokens.size() - first > kLongestTag)
      Unsupported("a very long or deep expression");
  }
  tokens.push_back({Token::kSign, end});
}

size_t FindTag(std::string_view text) {
  size_t start = text.find('{');
  while (start != std::string::npos && text.substr(start + 1, 1).find_first_of("{%#") != 0)
    start = text.find('{', start + 1);
  return start;
}

}  // namespace

Tokens::Tokens(std::string_view source) {
  // The first line end lets the first line begin as any other does.
  std::string lines = "\n" + Join(Split(source, "\r\n"), "\n");
  std::ranges::replace(lines, '\r', '\n');
  if (lines.size() > 1 && lines.ends_with('\n')) lines.pop_back();
  std::string_view rest = std::string_view(lines).substr(1);
  for (size_t start = 0; (start = FindTag(rest)) != std::string::npos;) {
    std::string_view text = rest.substr(0, start);
    const bool begins_line = lines[lines.size() - rest.size() - 1] == '\n';
    const char kind = rest[start + 1];
    rest.remove_prefix(start + 2);
    if (rest.starts_with('-')) {
      text = Strip(text, /*start=*/false, /*end=*/true);
    } else if (kind != '{' && !rest.starts_with('+')) {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || begins_line) && Strip(text.substr(line), true, true).empty())
        text = text.substr(0, line);
    }
    if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
    if (!text.empty()) tokens_.push_back({Token::kText, std::string(text)});
    TakeTag(rest, kind, tokens_);
  }
  tokens_.push_back({Token::kText, std::string(rest)});
  tokens_.push_back({Token::kEnd, ""});
}

const Token& Tokens::Peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

Token Tokens::Take() {
  Token token = Peek();
  ++next_;
  return token;
}

bool Tokens::Sees(std::string_view text, size_t ahead) const {
  const Token& token = Peek(ahead);
  return (token.kind == Token::kWord || token.kind == Token::kSign) && token.text == text;
}

bool Tokens::Accept(std::string_view text) {
  const bool sees = Sees(text);
  if (sees) ++next_;
  return sees;
}

void Tokens::Expect(std::string_view text) {
  if (!Accept(text)) Unexpected();
}

std::string Tokens::Name() {
  if (Peek().kind != Token::kWord) Unexpected();
  return Take().text;
}

void Tokens::Unexpected() const {
  if (Peek().kind == Token::kEnd) Unsupported("a block without an end");
  std::string text = Peek().text;
  for (size_t i = 1; i < 8 && Peek(i).kind != Token::kText; ++i) text += " " + Peek(i).text;
  Unsupported(std::format("the syntax at '{}'", text));
}

}  // namespace quarry::jinja
