#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "stages/stage.h"

namespace quarry {

// A question in tokens.
struct EncodedQuestion {
  struct Choice {
    // The prompt, and then the `own` tokens of this choice.
    std::vector<int32_t> tokens;
    int32_t own = 0;
    int32_t characters = 0;
  };

  std::vector<Choice> choices;
  int32_t right = 0;
};

// Questions as trees of tokens. What several choices or questions begin with has one row for each
// token, and so is computed once.
struct Forest {
  // A token of a choice, and the row that predicts it.
  struct Target {
    int32_t row;
    int32_t token;
    int32_t choice;
  };
  struct Question {
    int32_t choices;
    int32_t right;
  };

  // For each row. A parent comes first, lies in the same slice, and counts from its start. A root's
  // is -1.
  std::vector<int32_t> tokens;
  std::vector<int32_t> parents;
  // The rows in each slice.
  std::vector<int32_t> slices;
  // By row.
  std::vector<Target> targets;
  // For each choice, question by question.
  std::vector<int32_t> characters;
  std::vector<Question> questions;
};

// Writes the questions as so many forests of about one size. Some may be empty.
void WriteForests(std::vector<EncodedQuestion> questions, int64_t parts, JobContext& job);

// One part of the job's input "questions".
Forest ReadForest(const JobContext& job, int64_t part);

}  // namespace quarry
