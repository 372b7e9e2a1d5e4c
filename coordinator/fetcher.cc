#include "coordinator/fetcher.h"

#include <future>

#include "base/error.h"
#include "hub/cache.h"
#include "proto/outcome.h"
#include "proto/tasks.pb.h"
#include "stages/abilities.h"

namespace quarry {
namespace {

proto::Outcome Download(const proto::Job& job, const std::function<void(double)>& progress) {
  proto::Outcome outcome;
  try {
    const auto task = ParseRecord<proto::FetchTask>(job.settings());
    Fetch(task.revision(), task.file(), DigestMemo(task.home()), progress);
    outcome.mutable_result();
  } catch (const std::exception& error) {
    outcome = OutcomeOf(error);
    // Nothing would pause before the next try.
    if (outcome.has_no_room()) outcome.set_failure(Sendable(error.what()));
  }
  return outcome;
}

void Attempt(const proto::Assignment& assignment, Desk& desk) {
  const std::string& key = assignment.job().key();
  std::atomic<double> fraction = 0;
  std::atomic<bool> held = true;
  std::future<proto::Outcome> outcome =
      std::async(std::launch::async, Download, assignment.job(), [&](double done) {
        if (!held) throw std::runtime_error("the job is no longer wanted");
        fraction = done;
      });
  for (double told = 0;
       held && outcome.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready;) {
    proto::Progress news;
    if (fraction != told) news.set_fraction(told = fraction);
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

void RunFetcher(Desk& desk, const std::string& name) {
  const WorkerInfo info{name, UINT64_MAX, CoordinatorAbilities(), /*gpu=*/false, /*built_in=*/true};
  try {
    for (;;) {
      std::optional<proto::Assignment> assignment;
      desk.Await([&](Scheduler& scheduler,
                     bool is_last) { return (assignment = scheduler.Claim(info)) || is_last; },
                 /*patience=*/1);
      if (assignment) Attempt(*assignment, desk);
    }
  } catch (const Unavailable&) {
    return;
  }
}

}  // namespace quarry
