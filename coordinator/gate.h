#pragma once

#include <string>
#include <vector>

#include "proto/recipe.pb.h"
#include "proto/run.pb.h"

namespace quarry {

// An output with its scores, and the limits that they miss. A score that is absent or not a number
// misses its limit. `scores` are the results whose metrics count; null ones are left out.
proto::FinishedOutput JudgeOutput(const proto::JobResult& folder,
                                  const std::vector<const proto::JobResult*>& scores,
                                  const proto::Gate& gate);

// Says which outputs failed their gates, and how. Empty if none did.
std::string GateFailures(const proto::RunStatus& status);

}  // namespace quarry
