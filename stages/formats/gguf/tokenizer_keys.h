#pragma once

#include <string>

#include "model/tokenizer/vocabulary.h"
#include "stages/formats/gguf/header.h"

namespace quarry::gguf {

// Which of llama.cpp's tokenizers does what a tokenizer.json does.
struct TokenizerKind {
  // The name of its rule for splitting text. Empty for SentencePiece's style, which has none.
  std::string splitter;
  bool prepends_space = false;
};

// An InputError if none does.
TokenizerKind Classify(const Vocabulary& vocabulary);

// `rows` are the embedding's.
void SetTokenizerKeys(const SideFiles& files, int64_t rows, Header& header);
// About the size of the lists among those keys.
uint64_t TokenizerBytes(const Vocabulary& vocabulary, int64_t rows);

}  // namespace quarry::gguf
