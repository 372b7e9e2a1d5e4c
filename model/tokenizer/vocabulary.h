#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "model/chat.h"
#include "model/checkpoint.h"

namespace quarry {

// A BPE tokenizer as data, for formats whose runtimes tokenize by themselves.
struct Vocabulary {
  // By id, with the added ones. Empty for an id that no token has.
  std::vector<std::string> tokens;
  // The first is applied first.
  std::vector<std::pair<std::string, std::string>> merges;
  // The rest of tokenizer.json.
  nlohmann::json rules;
  // The ids that go before a text.
  std::vector<int32_t> prefix;
  SpecialTokens special;

  // A section of the rules as a list of steps, with every "Sequence" undone.
  std::vector<nlohmann::json> Steps(const char* section) const;
};

// An InputError if tokenizer.json is missing or damaged, or has ids from `rows` on. Added tokens
// with such ids are left out.
Vocabulary ReadVocabulary(const SideFiles& files, int64_t rows);

struct ChatSetup {
  // Those that the tokenizer, the special tokens and the chat template are read from.
  SideFiles files;
  Vocabulary vocabulary;
};

// Read on first use and kept, as that takes longer than the rest of a plan. For one thread.
const ChatSetup& ChatSetupOf(const Checkpoint& checkpoint);

// Appends the ids that a `post_processor` puts before a text.
void ReadPrefix(const nlohmann::json& processor, std::vector<int32_t>& ids);

}  // namespace quarry
