#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "coordinator/plan/parts.h"
#include "coordinator/plan/source_model.h"
#include "hub/dataset.h"
#include "proto/calibrate.pb.h"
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
  // calibration's first. The sources of a mixture follow one another.
  Parts Add(Purpose purpose, const std::vector<std::string>& checks);

  // Adds only the jobs that read files, and makes them checks: they are cheap, and can show faults.
  void AddToChecks(Purpose purpose, std::vector<std::string>& checks);

 private:
  // A source, and how many of the samples it gives.
  struct Share {
    proto::DataSource source;
    uint32_t samples;
  };

  void CheckSize(Purpose purpose) const;
  std::vector<Share> Shares(Purpose purpose) const;
  Parts AddSelf(Purpose purpose, uint32_t samples, const std::vector<std::string>& checks);
  std::string AddText(Purpose purpose, const Share& share, const std::vector<std::string>& checks);
  proto::CalibrateTask TextTask(Purpose purpose, const Share& share);
  void HoldOut(proto::CalibrateTask& task);
  const Dataset& Open(const proto::DataSource& source);

  proto::Recipe& recipe_;
  SourceModel& model_;
  const DigestMemo& digests_;
  JobGraph& graph_;
  // By data, config and split.
  std::map<std::array<std::string, 3>, Dataset> datasets_;
};

}  // namespace quarry
