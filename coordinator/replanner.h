#pragma once

#include "base/file.h"
#include "coordinator/desk.h"

namespace quarry {

// The plan that follows from the results that `plan` awaits, or the same if some are lacking.
proto::Plan FollowingPlan(proto::Plan plan, Desk& desk, const fs::path& home);

// Extends each run whose awaited jobs are done. Planning reads files and may ask the Hub, so it has
// a thread of its own. Returns once the desk closes.
void ExtendRuns(Desk& desk, const fs::path& home);

}  // namespace quarry
