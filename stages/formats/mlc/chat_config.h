#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "model/config/config.h"
#include "model/tokenizer/vocabulary.h"
#include "proto/recipe.pb.h"

namespace quarry::mlc {

// Those of the source's files that a folder keeps.
inline constexpr std::array kTokenizerFiles = {"tokenizer.model",   "tokenizer.json",
                                               "vocab.json",        "merges.txt",
                                               "added_tokens.json", "tokenizer_config.json"};

// MLC's name for a family, given that or the source's.
std::string ModelType(const std::string& family);

// Whether MLC slides the model's window, in place of a fixed context.
bool RunsWindows(const proto::Output& keys, const ModelConfig& config);

// An InputError unless MLC would compute what the source does.
void CheckModel(const ModelConfig& config);

// mlc-chat-config.json. An InputError if the keys or the chat template do not suit it.
nlohmann::ordered_json ChatConfig(const proto::Output& keys, const ModelConfig& config,
                                  const SideFiles& files, const Vocabulary& vocabulary);

}  // namespace quarry::mlc
