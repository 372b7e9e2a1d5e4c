#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/tokenizer/tokenizer.h"
#include "proto/eval.pb.h"
#include "stages/questions/forest.h"
#include "stages/questions/layouts.h"

namespace quarry {

// Turns text into tokens as lm-eval does.
class Encoder {
 public:
  explicit Encoder(const proto::Wording& wording);

  // With the BOS token, if the tokenizer has one.
  std::vector<int32_t> Encode(std::string_view text) const;

  // A prompt that is too long loses its start. `place` is for messages.
  EncodedQuestion Encode(const Question& question, const std::string& place) const;

 private:
  Tokenizer tokenizer_;
  int64_t vocabulary_;
  int64_t context_;
};

}  // namespace quarry
