#pragma once

#include "coordinator/plan/outputs.h"
#include "coordinator/plan/passes.h"

namespace quarry {

// Plans the jobs that score outputs against the source.
class EvalPlanner {
 public:
  EvalPlanner(SourceModel& model, PassPlanner& passes, JobGraph& graph, proto::Plan& plan)
      : model_(model), passes_(passes), graph_(graph), plan_(plan) {}

  // Scores the source on the built-in passage, if a gate asks for that.
  void AddPassage(const std::vector<std::string>& checks);

  // For an output whose folder is planned.
  void Add(ResolvedOutput& output, const Parts& tokens);

 private:
  // Returns what leaves the last block.
  Parts AddPass(const Pass& pass, const Parts& tokens);
  Pass PassOf(const ResolvedOutput& output) const;

  SourceModel& model_;
  PassPlanner& passes_;
  JobGraph& graph_;
  proto::Plan& plan_;
};

}  // namespace quarry
