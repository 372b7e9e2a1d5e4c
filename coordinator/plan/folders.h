#pragma once

#include <vector>

#include "coordinator/plan/eval_passes.h"
#include "coordinator/plan/source_model.h"

namespace quarry {

// Plans the jobs that take in the models under a recipe's `compare`, and pins those of the Hub.
std::vector<Subject> AdoptFolders(SourceModel& source, const DigestMemo& digests, JobGraph& graph,
                                  proto::Plan& plan);

}  // namespace quarry
