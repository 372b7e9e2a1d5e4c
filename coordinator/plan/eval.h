#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/eval_passes.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/questions.h"

namespace quarry {

// For an output whose folder is planned.
Subject SubjectOf(const ResolvedOutput& output, const Architecture& architecture);

// Plans the jobs that score outputs against the source. Those of the source have the same keys for
// every output and run.
class EvalPlanner {
 public:
  // Every job waits for those in `checks` at the time that it is added.
  EvalPlanner(SourceModel& model, const DigestMemo& digests, JobGraph& graph, proto::Plan& plan,
              const std::vector<std::string>& checks);

  // Adds the jobs that read the recipe's tasks, and may refuse them. Returns their keys.
  std::vector<std::string> ReadTasks();

  // Scores the source on the built-in passage, if a gate asks for that.
  void AddPassage();

  // Returns the job whose metrics are its scores. `tokens` are eval's windows.
  std::string Add(const Subject& output, const Parts& tokens);

  // The most that one job's activations take.
  uint64_t boundary_bytes() const { return boundary_bytes_; }

 private:
  std::vector<Portion> CutWindows(const Parts& tokens) const;
  std::string AddScore(const Subject& output, const Portion& portion);
  std::string AddDraft(const Subject& subject, const Portion& portion);
  std::string AddAnswer(const Subject& subject, const Portion& portion, bool passage = false);
  // What all jobs that compute logits have in common.
  JobSpec HeadSpec(const std::string& what, const Subject& subject, const Portion& portion);

  SourceModel& model_;
  const Architecture& a_;
  JobGraph& graph_;
  proto::Plan& plan_;
  EvalPasses passes_;
  QuestionPlanner questions_;
  std::vector<PlannedTask> tasks_;
  uint64_t boundary_bytes_ = 0;
};

}  // namespace quarry
