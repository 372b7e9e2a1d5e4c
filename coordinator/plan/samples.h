#pragma once

#include <map>
#include <string>
#include <vector>

#include "coordinator/plan/parts.h"
#include "coordinator/plan/source_model.h"
#include "proto/recipe.pb.h"

namespace quarry {

enum class Purpose { kCalibration, kEval };

// Plans the token windows of calibration and eval, which never overlap.
class SamplePlanner {
 public:
  // Fills in the defaults of both sections of `recipe`. A Hub data set is pinned there to its
  // commit once it is used.
  SamplePlanner(proto::Recipe& recipe, SourceModel& model, const DigestMemo& digests,
                JobGraph& graph);

  const proto::Data& Section(Purpose purpose) const;

  // Adds the jobs that make the windows, which wait for the jobs `checks`. If both are needed, add
  // calibration's first.
  Parts Add(Purpose purpose, const std::vector<std::string>& checks);

 private:
  void CheckSize(Purpose purpose) const;
  Parts AddSelf(Purpose purpose, const std::vector<std::string>& checks);
  std::string AddText(Purpose purpose, const std::vector<std::string>& checks);
  const proto::SourceFile& Open(Purpose purpose);

  proto::Recipe& recipe_;
  SourceModel& model_;
  const DigestMemo& digests_;
  JobGraph& graph_;
  // By the recipe's `data`.
  std::map<std::string, proto::SourceFile> files_;
};

}  // namespace quarry
