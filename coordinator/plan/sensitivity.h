#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/samples.h"
#include "proto/sensitivity.pb.h"

namespace quarry {

// What a budget needs measured.
struct Survey {
  // With its grids, feedback and seed.
  proto::SensitivityTask task;
  // Of the main units and the head, in order.
  std::vector<Unit> units;
  // Zero: the default.
  int64_t samples = 0;
};

struct PlannedSurvey {
  // The job that measures each unit.
  std::vector<std::string> keys;
  // The forward pass's results, which wait for the backward pass.
  uint64_t held_bytes = 0;
};

// Plans a forward pass over the first of calibration's `tokens`, a backward pass, and beside each
// step of that a job that measures the unit. Every job waits for those in `checks`.
PlannedSurvey PlanSensitivity(const Survey& survey, SourceModel& model,
                              const SamplePlanner& samples, const Parts& tokens, JobGraph& graph,
                              const std::vector<std::string>& checks);

}  // namespace quarry
