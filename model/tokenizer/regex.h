#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace quarry {

// A Unicode pattern as the `tokenizers` library reads it. Texts must be valid UTF-8.
class Regex {
 public:
  // An InputError if the pattern does not compile.
  explicit Regex(std::string_view pattern);
  static Regex Literal(std::string_view text);

  struct Piece {
    std::string_view text;
    bool matched;
  };
  // The matches and the gaps between them, in order. None is empty.
  std::vector<Piece> Split(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace quarry
