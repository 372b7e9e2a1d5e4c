#include <format>

#include "base/error.h"
#include "base/text.h"
#include "stages/calibrate/rows.h"
#include "stages/questions/encoder.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// With its prompt, for each choice.
constexpr int64_t kMostTokens = 1 << 25;

std::vector<Label> ReadLabels(const JobContext& job, const proto::QuestionsTask& task) {
  std::vector<Label> labels;
  ReadLines(job, task.labels(), [&](const std::string& line, bool, int64_t number) {
    if (const std::string_view text = Trim(line); !text.empty()) {
      labels.push_back(
          {std::string(text), std::format("{}, line {}", task.labels().name(), number)});
    }
    return task.limit() == 0 || labels.size() < task.limit();
  });
  return labels;
}

}  // namespace

void RunQuestions(JobContext& job) {
  const auto task = job.Settings<proto::QuestionsTask>();
  const Encoder encoder(task.wording());
  const std::vector<Label> labels =
      task.has_labels() ? ReadLabels(job, task) : std::vector<Label>();
  std::vector<EncodedQuestion> questions;
  int64_t tokens = 0;
  const auto take = [&](const Row& row, const std::string& place) {
    std::optional<Label> label;
    if (task.has_labels()) {
      if (questions.size() == labels.size()) {
        throw InputError("{} has no answer: {} has only {}", place, task.labels().name(),
                         labels.size());
      }
      label = labels[questions.size()];
    }
    questions.push_back(encoder.Encode(ReadQuestion(row, place, label), place));
    for (const auto& choice : questions.back().choices) tokens += std::ssize(choice.tokens);
    if (tokens > kMostTokens) {
      throw InputError("{}: the task has more than {} tokens by here; give it a 'limit'", place,
                       kMostTokens);
    }
    return questions.size() != task.limit();
  };
  for (const proto::SourceFile& file : task.data()) {
    if (!ReadRows(job, file, take)) break;
  }

  if (questions.empty()) throw InputError("{} has no questions", task.data(0).name());
  if (labels.size() > questions.size()) {
    throw InputError("{} has no question: {} has only {}", labels[questions.size()].place,
                     task.data(0).name(), questions.size());
  }
  WriteForests(std::move(questions), task.parts(), job);
}

}  // namespace quarry
