#include "coordinator/errands.h"

#include <future>

#include "base/error.h"
#include "hub/cache.h"
#include "proto/outcome.h"
#include "proto/tasks.pb.h"
#include "stages/abilities.h"

namespace quarry {
namespace {

proto::JobResult Download(const proto::Assignment& assignment,
                          const std::function<void(double)>& progress) {
  const auto task = ParseRecord<proto::FetchTask>(assignment.job().settings());
  Fetch(task.revision(), task.file(), DigestMemo(task.home()), progress);
  return {};
}

proto::Outcome Run(const Errand& errand, const proto::Assignment& assignment,
                   const std::function<void(double)>& progress) {
  proto::Outcome outcome;
  try {
    *outcome.mutable_result() = errand(assignment, progress);
  } catch (const std::exception& error) {
    outcome = OutcomeOf(error);
    // Nothing would pause before the next try.
    if (outcome.has_no_room()) outcome.set_failure(Sendable(error.what()));
  }
  return outcome;
}

void Attempt(const Errand& errand, const proto::Assignment& assignment, Desk& desk) {
  const std::string& key = assignment.job().key();
  std::atomic<double> fraction = 0;
  std::atomic<bool> moved = false;
  std::atomic<bool> held = true;
  std::future<proto::Outcome> outcome =
      std::async(std::launch::async, Run, errand, assignment, [&](double done) {
        if (!held) throw std::runtime_error("the job is no longer wanted");
        fraction = done;
        moved = true;
      });
  while (held && outcome.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    proto::Progress news;
    if (moved.exchange(false)) news.set_fraction(fraction);
    try {
      desk.Call(
          [&](Scheduler& scheduler) { held = scheduler.Heartbeat(key, assignment.token(), news); });
    } catch (const Unavailable&) {
      held = false;
    }
  }
  const proto::Outcome end = outcome.get();
  desk.Call([&](Scheduler& scheduler) { scheduler.Finish(key, assignment.token(), end); });
}

}  // namespace

Errands FetchErrands() { return {{std::string(kFetchStage.name), Download}}; }

void RunErrands(Desk& desk, const Errands& errands, const std::string& name) {
  std::vector<StageDescription> stages(kCoordinatorStages.begin(), kCoordinatorStages.end());
  std::erase_if(stages, [&](const StageDescription& own) { return !errands.contains(own.name); });
  const WorkerInfo info{name, UINT64_MAX, StageAbilities(stages), /*gpu=*/false, /*built_in=*/true};
  try {
    for (;;) {
      std::optional<proto::Assignment> assignment;
      desk.Await([&](Scheduler& scheduler,
                     bool is_last) { return (assignment = scheduler.Claim(info)) || is_last; },
                 /*patience=*/1);
      if (assignment) Attempt(errands.at(assignment->job().stage()), *assignment, desk);
    }
  } catch (const Unavailable&) {
    return;
  }
}

}  // namespace quarry
