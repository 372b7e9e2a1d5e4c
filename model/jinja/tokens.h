#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quarry::jinja {

struct Token {
  // A word is a name or a keyword. Signs include "{{", "}}", "{%" and "%}".
  enum Kind { kText, kWord, kSign, kString, kInteger, kFloat, kEnd };

  Kind kind;
  std::string text;
};

// A template's tokens, with white space cut as by `trim_blocks` and `lstrip_blocks`, and a place
// among them.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  const Token& Peek(size_t ahead = 0) const;
  Token Take();

  // These are for words and signs.
  bool Sees(std::string_view text, size_t ahead = 0) const;
  bool Accept(std::string_view text);
  void Expect(std::string_view text);
  std::string Name();

  // An InputError that quotes what comes next.
  [[noreturn]] void Unexpected() const;

 private:
  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace quarry::jinja
