#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/source_model.h"
#include "proto/recipe.pb.h"

namespace quarry {

// Fills in the defaults of `calibration` and `eval`.
void ApplyDataDefaults(proto::Recipe& recipe, const SourceModel& model);

enum class Purpose { kCalibration, kEval };

// The recipe's section for that purpose.
const proto::Data& DataFor(const proto::Recipe& recipe, Purpose purpose);

// Adds the job that makes the section's token windows, and returns its key. Eval's never overlap
// calibration's. Sampling from the model waits for the jobs `checks`.
std::string AddSamples(const proto::Recipe& recipe, Purpose purpose, SourceModel& model,
                       const DigestMemo& digests, const std::vector<std::string>& checks,
                       JobGraph& graph);

}  // namespace quarry
