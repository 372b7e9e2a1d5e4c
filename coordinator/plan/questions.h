#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/eval_passes.h"

namespace quarry {

struct PlannedTask {
  std::string name;
  // The job that reads it.
  std::string key;
  std::vector<Portion> portions;
};

// Plans the jobs that turn questions into tokens.
class QuestionPlanner {
 public:
  QuestionPlanner(SourceModel& model, const DigestMemo& digests, JobGraph& graph)
      : model_(model), digests_(digests), graph_(graph) {}

  // Fills in each task's name, and pins a Hub data set to its commit.
  std::vector<PlannedTask> AddTasks(proto::Data& eval);

  Portion AddPassage();

 private:
  PlannedTask AddTask(proto::Task& task);
  // `user` is the recipe's key that needs it.
  proto::Wording Wording(std::string_view user);

  SourceModel& model_;
  const DigestMemo& digests_;
  JobGraph& graph_;
};

}  // namespace quarry
