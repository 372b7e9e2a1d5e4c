#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace quarry {

// Encodes text as the `tokenizers` library does from the same tokenizer.json. BPE models only.
class Tokenizer {
 public:
  // A damaged file, or a rule that is not implemented, is an InputError.
  explicit Tokenizer(std::string_view json);
  ~Tokenizer();

  // `text` must be valid UTF-8. Adds no special tokens.
  std::vector<int32_t> Encode(std::string_view text) const;

  // What the model expects before a text: its BOS token, or nothing.
  const std::vector<int32_t>& prefix() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

// The length of the longest start of `text` that is valid UTF-8.
size_t ValidUtf8Length(std::string_view text);

}  // namespace quarry
