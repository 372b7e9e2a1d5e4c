#include "coordinator/pages/dashboard.h"

#include <absl/strings/numbers.h>

#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "coordinator/desk.h"
#include "coordinator/pages/page.h"
#include "coordinator/report.h"
#include "coordinator/watch/summary.h"
#include "coordinator/watch/watcher.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kEndedRuns = 30;
constexpr int kNights = 7;

// All that are running, and the last of the others. Newest first.
Json Runs(const Scheduler& scheduler) {
  Json runs = Json::array();
  size_t ended = 0;
  const std::vector<std::string> ids = scheduler.RunIds();
  for (const std::string& id : ids | std::views::reverse) {
    if (scheduler.FindPlan(id) == nullptr && ++ended > kEndedRuns) continue;
    const proto::RunStatus status = scheduler.Status(id);
    runs.push_back({{"run", id},
                    {"model", status.model()},
                    {"state", StateName(status)},
                    {"total", status.total_jobs()},
                    {"remaining", status.remaining_jobs()},
                    {"log_lines", scheduler.GetRun(id).log_lines()}});
    if (status.has_seconds_left()) runs.back()["seconds_left"] = status.seconds_left();
  }
  return runs;
}

Json Workers(const Scheduler& scheduler) {
  Json workers = Json::array();
  for (const auto& [name, worker] : scheduler.roster().all()) {
    if (worker.built_in) continue;
    const proto::Job* job = scheduler.FindPending(worker.job);
    workers.push_back({{"name", name},
                       {"memory", worker.memory_bytes},
                       {"gpu", worker.gpu},
                       {"aside", worker.aside_until > 0},
                       {"job", job == nullptr ? "" : job->label()}});
  }
  return workers;
}

Json Watches(const proto::WatchList& list) {
  Json watches = Json::array();
  for (const proto::WatchStatus& status : list.watches()) {
    Json nights = Json::array();
    for (const proto::Night& night :
         status.nights() | std::views::reverse | std::views::take(kNights)) {
      nights.push_back({{"headline", Headline(status.watch(), night)}, {"rows", NightRows(night)}});
    }
    watches.push_back(
        {{"name", status.watch().name()}, {"next_pass", status.next_pass()}, {"nights", nights}});
  }
  return watches;
}

Json Overview(Desk& desk, const Watcher& watcher) {
  Json overview = {{"watches", Watches(watcher.List())}};
  desk.Call([&](Scheduler& scheduler) {
    overview["runs"] = Runs(scheduler);
    overview["workers"] = Workers(scheduler);
  });
  return overview;
}

// With its log, but for the lines that the page has already.
Json Run(Desk& desk, const Site::Query& query) {
  uint64_t known = 0;
  if (!query.contains("id") ||
      (query.contains("log_lines") && !absl::SimpleAtoi(query.at("log_lines"), &known))) {
    throw InputError("ask for /run?id=RUN&log_lines=NUMBER");
  }
  const std::string& id = query.at("id");
  proto::RunStatus status;
  proto::Trace trace;
  std::vector<std::string> log;
  desk.Call([&](Scheduler& scheduler) {
    status = scheduler.Status(id);
    trace = scheduler.Trace(id);
    log = scheduler.Log(id, known);
  });
  Json run = RunData(status, trace);
  run["log"] = log;
  return run;
}

Site::Reply AsReply(const Json& json) { return {"application/json", SafeJson(json)}; }

}  // namespace

Site DashboardSite(Desk& desk, const Watcher& watcher) {
  Site site{.option = "--dashboard", .reader = Role::kSubmitter};
  site.pages["/"] = [](const Site::Query&) {
    return Site::Reply{"text/html; charset=utf-8", DashboardHtml(), DashboardPolicy()};
  };
  site.pages["/overview"] = [&](const Site::Query&) { return AsReply(Overview(desk, watcher)); };
  site.pages["/run"] = [&](const Site::Query& query) { return AsReply(Run(desk, query)); };
  return site;
}

}  // namespace quarry
