#include "coordinator/plan/questions.h"

#include <algorithm>
#include <array>
#include <format>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "coordinator/plan/parts.h"
#include "hub/dataset.h"

namespace quarry {
namespace {

// A plan reads no questions, so their size is a guess, which only spreads the work.
constexpr int64_t kQuestionTokens = 64;

int64_t GuessQuestions(const Dataset& dataset, const proto::Task& task) {
  int64_t questions = 1;
  for (const proto::SourceFile& file : dataset.files) {
    const bool is_plain = file.name().ends_with(".jsonl") || file.name().ends_with(".json");
    questions += static_cast<int64_t>(file.size()) / (kQuestionTokens * (is_plain ? 6 : 3));
  }
  return task.has_limit() ? std::min<int64_t>(questions, task.limit()) : questions;
}

// The config, or the last part of the path that is not the name of a split.
std::string DefaultName(const proto::Task& task) {
  constexpr auto kPlain = std::to_array<std::string_view>(
      {"data", "dev", "test", "train", "val", "valid", "validation"});
  if (task.has_config()) return task.config();
  for (fs::path path = task.data(); path.has_relative_path(); path = path.parent_path()) {
    std::string name = path.filename();
    name.erase(std::min(name.size(), name.find_first_of(".@")));
    if (!name.empty() && std::ranges::count(kPlain, name.substr(0, name.find('-'))) == 0)
      return name;
  }
  return "task";
}

Dataset Open(const proto::Task& task, const DigestMemo& digests) {
  proto::DataSource source;
  source.set_data(task.data());
  if (task.has_config()) source.set_config(task.config());
  if (task.has_split()) source.set_split(task.split());
  // As in lm-eval. Of the others, the test splits have no answers.
  if (task.data().contains("ai2_arc")) return OpenDataset(source, digests, {"test"});
  return OpenDataset(source, digests, {"validation", "test"});
}

}  // namespace

std::vector<PlannedTask> QuestionPlanner::AddTasks(proto::Data& eval) {
  std::vector<PlannedTask> tasks;
  std::set<std::string> names;
  for (proto::Task& task : *eval.mutable_tasks()) {
    if (!task.has_name()) task.set_name(DefaultName(task));
    if (task.name().contains('/')) {
      throw InputError("the task '{}' needs a 'name' without a slash", task.name());
    }
    if (!names.insert(task.name()).second) {
      throw InputError("two tasks are named '{}'; give each a 'name' of its own", task.name());
    }
    tasks.push_back(AddTask(task));
  }
  return tasks;
}

PlannedTask QuestionPlanner::AddTask(proto::Task& task) {
  const Dataset dataset = Open(task, digests_);
  task.set_data(dataset.pinned_name);
  const std::vector<SampleRange> ranges = CutPass(GuessQuestions(dataset, task), kQuestionTokens);

  proto::QuestionsTask settings;
  *settings.mutable_wording() = Wording("eval.tasks");
  settings.mutable_data()->Assign(dataset.files.begin(), dataset.files.end());
  if (task.has_labels()) {
    proto::DataSource labels;
    labels.set_data(task.labels());
    *settings.mutable_labels() = OpenDataset(labels, digests_).files.front();
  }
  settings.set_limit(task.limit());
  settings.set_parts(ranges.size());
  const int64_t tokens = kQuestionTokens * (ranges.back().first + ranges.back().count);
  PlannedTask planned{task.name(),
                      graph_.Add(kQuestionsStage, settings,
                                 {.label = "tokenize " + task.name(),
                                  .cost = 1e10 + 1e6 * static_cast<double>(tokens),
                                  .memory_bytes = 32 * static_cast<uint64_t>(tokens),
                                  .result_bytes = 16 * static_cast<uint64_t>(tokens)})};
  for (size_t part = 0; part < ranges.size(); ++part) {
    Portion portion{.inputs = {{"questions", planned.key}},
                    .samples = ranges.front().count,
                    .tokens = kQuestionTokens,
                    .suffix = PartLabel(" on " + task.name(), part, ranges.size())};
    portion.settings.set_part(part);
    planned.portions.push_back(std::move(portion));
  }
  return planned;
}

Portion QuestionPlanner::AddPassage() {
  proto::PassageTask task;
  *task.mutable_wording() = Wording("eval.gate.max_source_perplexity");
  return {
      .inputs = {{"questions", graph_.Add(kPassageStage, task, {.label = "tokenize the passage"})}},
      .samples = 1,
      .tokens = 256,
      .suffix = " on the passage"};
}

proto::Wording QuestionPlanner::Wording(std::string_view user) {
  if (!model_.folder().Has("tokenizer.json")) {
    throw InputError("{} needs the model's tokenizer.json; add it", user);
  }
  proto::Wording wording;
  *wording.mutable_tokenizer() = model_.File("tokenizer.json");
  wording.set_vocabulary(model_.architecture().vocabulary);
  wording.set_context(std::min<int64_t>(model_.config().max_positions, UINT32_MAX));
  return wording;
}

}  // namespace quarry
