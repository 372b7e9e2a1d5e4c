#include "coordinator/replanner.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "coordinator/plan/planner.h"
#include "proto/outcome.h"

namespace quarry {
namespace {

void Extend(const std::string& id, const proto::Plan& plan, Desk& desk, const fs::path& home) {
  std::optional<proto::Plan> next;
  std::string error;
  bool invalid_input = false;
  try {
    next = FollowingPlan(plan, desk, home);
  } catch (const std::exception& thrown) {
    error = Sendable(thrown.what());
    invalid_input = dynamic_cast<const InputError*>(&thrown) != nullptr;
  }
  desk.Call([&](Scheduler& scheduler) {
    // The run may have been cancelled meanwhile, and resumed with another recipe.
    if (!std::ranges::contains(scheduler.RunsToExtend(), id) ||
        scheduler.FindPlan(id)->recipe().SerializeAsString() != plan.recipe().SerializeAsString())
      return;
    next ? scheduler.Extend(id, std::move(*next)) : scheduler.Fail(id, error, invalid_input);
  });
}

}  // namespace

proto::Plan FollowingPlan(proto::Plan plan, Desk& desk, const fs::path& home) {
  JobResults results;
  desk.Call([&](Scheduler& scheduler) {
    for (const std::string& key : plan.awaited_keys()) {
      if (const proto::JobResult* result = scheduler.FindResult(key)) results[key] = *result;
    }
  });
  if (results.empty() || std::ssize(results) < plan.awaited_keys_size()) return plan;
  return MakePlan(plan.recipe(), home, results);
}

void ExtendRuns(Desk& desk, const fs::path& home) {
  try {
    for (;;) {
      std::vector<std::string> ids;
      proto::Plan plan;
      desk.Await(
          [&](Scheduler& scheduler, bool is_last) {
            ids = scheduler.RunsToExtend();
            if (!ids.empty()) plan = *scheduler.FindPlan(ids.front());
            return !ids.empty() || is_last;
          },
          /*patience=*/60);
      if (!ids.empty()) Extend(ids.front(), plan, desk, home);
    }
  } catch (const Unavailable&) {
    return;
  }
}

}  // namespace quarry
