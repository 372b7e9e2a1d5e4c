#include "coordinator/watch/watcher.h"

#include <algorithm>
#include <condition_variable>
#include <iostream>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "coordinator/plan/publish.h"
#include "coordinator/watch/pass.h"
#include "coordinator/watch/records.h"
#include "coordinator/watch/rules.h"
#include "coordinator/watch/schedule.h"
#include "coordinator/watch/summary.h"
#include "hub/cache.h"
#include "hub/http.h"

namespace quarry {
namespace {

// Runs that take longer are reported as they stand.
constexpr int64_t kLongestNight = 86400;
// Over about an hour.
constexpr int kWebhookTries = 13;
// In the ledger, in place of the URL.
constexpr const char* kHasWebhook = "set";

// Tests move it to another night.
int64_t WallSeconds() {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  return now.time_since_epoch().count() + std::stoll(GetEnv("QUARRY_CLOCK_SHIFT").value_or("0"));
}

int64_t NextPass(const proto::WatchRecord& record) {
  return Schedule(record.watch().schedule(), record.watch().time_zone()).Next(record.done_until());
}

proto::WatchStatus Describe(const proto::WatchRecord& record) {
  proto::WatchStatus status;
  *status.mutable_watch() = record.watch();
  status.set_next_pass(NextPass(record));
  return status;
}

}  // namespace

std::map<std::string, proto::WatchRecord> Watcher::Read(const std::string& name) const {
  std::map<std::string, proto::WatchRecord> records;
  desk_.Call([&](Scheduler& scheduler) { records = ReadWatches(scheduler); });
  if (name.empty()) return records;
  if (!records.contains(name))
    throw InputError("there is no watch '{}'; `quarry watch list` lists them", name);
  return {{name, records[name]}};
}

proto::WatchStatus Watcher::Add(proto::Watch watch, bool asks_hub) {
  watch = ResolveWatch(std::move(watch));
  for (const proto::Recipe* own : Templates(watch)) {
    if (!own->has_publish()) continue;
    proto::Recipe recipe = *own;
    RequireEval(recipe);
    publisher_.Authorize(recipe, /*is_operator=*/true);
    const std::string any = "quarry-check";
    const proto::Publish target = ResolveTarget(recipe.publish(), {any, "a", "n", "f", "s"});
    if (asks_hub) publisher_.Check(target, any);
  }
  const std::scoped_lock lock(mutex_);
  if (!watch.webhook().empty()) {
    // Such URLs are secrets, which stay out of the ledger and its backups.
    fs::create_directories(home_.webhooks());
    ReplaceFile(home_.webhooks() / watch.name(), watch.webhook(), 0600);
    watch.set_webhook(kHasWebhook);
  }
  proto::WatchRecord record = Read()[watch.name()];
  const int64_t now = WallSeconds();
  if (!record.has_watch() || record.watch().schedule() != watch.schedule())
    record.set_done_until(now);
  const std::vector<std::string> known = Authors(record.watch());
  for (const std::string& author : Authors(watch)) {
    if (!std::ranges::binary_search(known, author)) (*record.mutable_new_authors())[author] = now;
  }
  *record.mutable_watch() = watch;
  desk_.Call([&](Scheduler& scheduler) { WriteWatch(scheduler, record); });
  if (watch.webhook().empty()) fs::remove(home_.webhooks() / watch.name());
  return Describe(record);
}

void Watcher::Remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (name.empty()) throw InputError("name the watch to remove");
  Read(name);
  FreeDownloads(name);
  desk_.Call([&](Scheduler& scheduler) { EraseWatch(scheduler, name); });
  fs::remove(home_.webhooks() / name);
}

proto::WatchList Watcher::List() const {
  proto::WatchList list;
  for (const auto& [name, record] : Read()) {
    proto::WatchStatus& status = *list.add_watches() = Describe(record);
    desk_.Call([&](Scheduler& scheduler) {
      for (const proto::Night& night : record.nights())
        *status.add_nights() = WithRuns(scheduler, night);
    });
  }
  return list;
}

proto::WatchList Watcher::PassNow(const proto::PassRequest& request) {
  const std::scoped_lock lock(mutex_);
  proto::WatchList list;
  for (const auto& [name, record] : Read(request.name())) {
    const proto::Night night =
        MakePass(record, {desk_, publisher_, home_.root(), WallSeconds(), request.dry_run()});
    proto::WatchStatus& status = *list.add_watches() = Describe(Read(name).at(name));
    desk_.Call([&](Scheduler& scheduler) { *status.add_nights() = WithRuns(scheduler, night); });
  }
  if (list.watches().empty())
    throw InputError("there is no watch; `quarry watch add FILE` adds one");
  return list;
}

bool Watcher::Announce(const proto::Watch& watch, proto::Night& night) {
  if (watch.webhook().empty()) return true;
  Backoff& backoff = backoffs_[watch.name()];
  if (NowSeconds() < backoff.next_try) return false;
  std::string fault = "its URL is gone from QUARRY_HOME; add the watch again";
  try {
    if (const fs::path file = home_.webhooks() / watch.name(); fs::exists(file)) {
      const HttpResponse response = HttpSend({.url = ReadFile(file),
                                              .method = "POST",
                                              .content_type = "application/json",
                                              .body = WebhookBody(watch, night)});
      fault = response.ok() ? "" : std::format("HTTP {}", response.status);
    }
  } catch (const NetworkError& error) {
    fault = error.what();
  }
  if (!fault.empty() && ++backoff.failures < kWebhookTries) {
    backoff.next_try = NowSeconds() + (1 << (backoff.failures - 1));
    return false;
  }
  if (!fault.empty())
    std::cerr << std::format("quarry: the webhook of watch {} failed: {}\n", watch.name(), fault);
  backoff = {};
  return true;
}

void Watcher::CloseNights(proto::WatchRecord& record) {
  for (proto::Night& night : *record.mutable_nights()) {
    if (night.closed()) continue;
    proto::Night told;
    desk_.Call([&](Scheduler& scheduler) { told = WithRuns(scheduler, night); });
    const bool is_running = std::ranges::any_of(told.verdicts(), [](const proto::Verdict& own) {
      return own.has_run() && own.run().state() == proto::RunStatus::RUNNING;
    });
    if (is_running && WallSeconds() < night.time() + kLongestNight) continue;
    if (!Announce(record.watch(), told)) continue;
    FreeDownloads(record.watch().name());
    night.set_closed(true);
    desk_.Call([&](Scheduler& scheduler) { WriteWatch(scheduler, record); });
  }
}

// Nothing else would ever take a night's sources off the disk.
void Watcher::FreeDownloads(const std::string& watch) {
  Releases releases;
  std::set<std::string> in_use;
  desk_.Call([&](Scheduler& scheduler) {
    releases = ReadReleases(scheduler, watch);
    for (const std::string& id : scheduler.RunIds()) {
      const proto::Plan* plan = scheduler.FindPlan(id);
      // A private coordinator does not know what the runs of the real one read.
      if (plan == nullptr && scheduler.GetRun(id).status().state() == proto::RunStatus::RUNNING)
        releases.clear();
      if (plan == nullptr) continue;
      for (const proto::Job& job : plan->jobs()) {
        for (const proto::SourceFile& file : job.sources()) in_use.insert(file.path());
      }
    }
  });
  const auto is_used = [&](const std::string& path) { return in_use.contains(path); };
  for (auto& [model, release] : releases) {
    if (release.downloads().empty() || std::ranges::any_of(release.downloads(), is_used)) continue;
    for (const std::string& path : release.downloads()) RemoveFromCache(path);
    release.clear_downloads();
    desk_.Call([&](Scheduler& scheduler) { WriteRelease(scheduler, watch, model, release); });
  }
}

void Watcher::Serve(const std::stop_token& stop) {
  std::condition_variable_any alarm;
  std::unique_lock lock(mutex_);
  for (auto pause = std::chrono::seconds(0);
       !alarm.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); });) {
    pause = std::chrono::seconds(1);
    try {
      for (auto& [name, record] : Read()) {
        CloseNights(record);
        // However many were missed, one pass catches up.
        if (const int64_t now = WallSeconds(); NextPass(record) <= now)
          MakePass(record, {desk_, publisher_, home_.root(), now, /*dry_run=*/false, stop});
      }
    } catch (const Unavailable&) {
      return;
    } catch (const std::exception& error) {
      std::cerr << std::format("quarry: the watches wait for a minute: {}\n", error.what());
      pause = std::chrono::minutes(1);
    }
  }
}

}  // namespace quarry
