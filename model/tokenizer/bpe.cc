#include "model/tokenizer/bpe.h"

#include <utf8proc.h>

#include <nlohmann/json.hpp>
#include <queue>
#include <utility>

#include "base/error.h"

namespace quarry {
namespace {

constexpr int32_t kMerged = -1;

uint64_t Pair(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// Older files join the two halves with a space.
std::pair<std::string, std::string> Halves(const nlohmann::json& merge) {
  if (merge.is_array()) return merge;
  const std::string text = merge;
  const size_t space = text.find(' ');
  return {text.substr(0, space), text.substr(space + 1)};
}

}  // namespace

Bpe::Bpe(const nlohmann::json& model)
    : vocabulary_(model.at("vocab").get<decltype(vocabulary_)>()),
      fuse_unknown_(model.value("fuse_unk", false)),
      byte_fallback_(model.value("byte_fallback", false)),
      ignore_merges_(model.value("ignore_merges", false)) {
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const nlohmann::json value = model.value(key, nlohmann::json());
    if (!value.is_null() && value != 0 && value != nlohmann::json("")) {
      throw InputError("tokenizer.json sets '{}', which is not implemented", key);
    }
  }
  const auto id = [&](const std::string& token) {
    const auto found = vocabulary_.find(token);
    if (found != vocabulary_.end()) return found->second;
    throw InputError("tokenizer.json uses '{}', which its vocabulary lacks", token);
  };
  if (const auto unknown = model.value("unk_token", nlohmann::json()); unknown.is_string()) {
    unknown_ = id(unknown);
  }
  int32_t rank = 0;
  for (const nlohmann::json& merge : model.at("merges")) {
    const auto [left, right] = Halves(merge);
    merges_[Pair(id(left), id(right))] = {rank++, id(left + right)};
  }
}

bool Bpe::AppendBytes(const std::string& character, std::vector<int32_t>& ids) const {
  const size_t before = ids.size();
  for (const unsigned char byte : character) {
    const auto token = vocabulary_.find(std::format("<0x{:02X}>", byte));
    if (token == vocabulary_.end()) {
      ids.resize(before);
      return false;
    }
    ids.push_back(token->second);
  }
  return true;
}

std::vector<int32_t> Bpe::Characters(const std::string& word) const {
  std::vector<int32_t> ids;
  // As in `tokenizers`, an unknown token is held back until the next known character.
  bool held = false;
  const auto release = [&] {
    if (std::exchange(held, false) && unknown_) ids.push_back(*unknown_);
  };
  for (size_t i = 0; i < word.size();) {
    const std::string character = word.substr(i, utf8proc_utf8class[word[i] & 0xFF]);
    i += character.size();
    if (const auto found = vocabulary_.find(character); found != vocabulary_.end()) {
      release();
      ids.push_back(found->second);
    } else if (!byte_fallback_ || !AppendBytes(character, ids)) {
      if (!fuse_unknown_) release();
      held = true;
    }
  }
  release();
  return ids;
}

void Bpe::Encode(const std::string& word, std::vector<int32_t>& ids) const {
  if (ignore_merges_) {
    if (const auto found = vocabulary_.find(word); found != vocabulary_.end()) {
      ids.push_back(found->second);
      return;
    }
  }
  std::vector<int32_t> symbols = Characters(word);
  const auto size = std::ssize(symbols);
  std::vector<int64_t> previous(size);
  std::vector<int64_t> next(size);
  for (int64_t i = 0; i < size; ++i) {
    previous[i] = i - 1;
    next[i] = i + 1;
  }

  const auto merge_at = [&](int64_t left) -> const Merge* {
    if (left < 0 || next[left] == size || symbols[left] == kMerged) return nullptr;
    const auto found = merges_.find(Pair(symbols[left], symbols[next[left]]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  // Lowest rank first, then leftmost.
  using Candidate = std::pair<int32_t, int64_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](int64_t left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };
  for (int64_t i = 0; i < size; ++i) offer(i);

  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // A neighbour merged first.
    symbols[left] = merge->id;
    symbols[next[left]] = kMerged;
    next[left] = next[next[left]];
    if (next[left] < size) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  for (int64_t i = 0; i < size; i = next[i]) ids.push_back(symbols[i]);
}

}  // namespace quarry
