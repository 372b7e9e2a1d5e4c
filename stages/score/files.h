#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "model/safetensors.h"

namespace quarry {

// What the jobs of eval hand on: files of named lists of records.

// "scores" has a TokenScore for each token, window by window. "run" has one ScoreRun.
inline constexpr const char* kScoresFile = "scores.safetensors";
// "drafts" has the MTP head's likeliest token for each position, as an int32_t.
inline constexpr const char* kDraftsFile = "drafts.safetensors";
// "answers" has an Answer for each question.
inline constexpr const char* kAnswersFile = "answers.safetensors";

struct TokenScore {
  float divergence;
  // Of the next token, in nats. A window's last position has none.
  float surprise;
  float source_surprise;
  int32_t best;
  int32_t source_best;
};

struct ScoreRun {
  int32_t window_tokens;
  int32_t ran_graph;
};

// Numbers of choices.
struct Answer {
  int32_t right;
  int32_t likeliest;
  int32_t likeliest_by_character;
};

}  // namespace quarry
