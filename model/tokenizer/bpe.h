#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace quarry {

// Byte-pair encoding: the "model" section of tokenizer.json.
class Bpe {
 public:
  explicit Bpe(const nlohmann::json& model);

  // Appends the ids of one word, in O(n log n) of its length.
  void Encode(const std::string& word, std::vector<int32_t>& ids) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  std::vector<int32_t> Characters(const std::string& word) const;
  // Appends nothing unless every byte has a token.
  bool AppendBytes(const std::string& character, std::vector<int32_t>& ids) const;

  std::unordered_map<std::string, int32_t> vocabulary_;
  // By the two ids, side by side.
  std::unordered_map<uint64_t, Merge> merges_;
  std::optional<int32_t> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool ignore_merges_;
};

}  // namespace quarry
