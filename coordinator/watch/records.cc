#include "coordinator/watch/records.h"

namespace quarry {
namespace {

constexpr const char* kWatches = "watch/";

std::string ReleasesOf(const std::string& watch) { return "release/" + watch + "/"; }

template <typename Record>
std::map<std::string, Record> ReadAll(Scheduler& scheduler, const std::string& prefix) {
  std::map<std::string, Record> records;
  scheduler.Scan(prefix, [&](const std::string& name, const std::string& value) {
    records[name] = ParseRecord<Record>(value);
  });
  return records;
}

}  // namespace

std::map<std::string, proto::WatchRecord> ReadWatches(Scheduler& scheduler) {
  return ReadAll<proto::WatchRecord>(scheduler, kWatches);
}

void WriteWatch(Scheduler& scheduler, const proto::WatchRecord& record) {
  scheduler.Put(kWatches + record.watch().name(), record.SerializeAsString());
}

void EraseWatch(Scheduler& scheduler, const std::string& watch) {
  for (const auto& [model, release] : ReadReleases(scheduler, watch))
    scheduler.Put(ReleasesOf(watch) + model, std::nullopt);
  scheduler.Put(kWatches + watch, std::nullopt);
}

Releases ReadReleases(Scheduler& scheduler, const std::string& watch) {
  return ReadAll<proto::Release>(scheduler, ReleasesOf(watch));
}

void WriteRelease(Scheduler& scheduler, const std::string& watch, const std::string& model,
                  const proto::Release& release) {
  scheduler.Put(ReleasesOf(watch) + model, release.SerializeAsString());
}

proto::Night WithRuns(const Scheduler& scheduler, proto::Night night) {
  for (proto::Verdict& verdict : *night.mutable_verdicts()) {
    if (!verdict.has_run()) continue;
    proto::RunStatus& run = *verdict.mutable_run() = scheduler.GetRun(verdict.run().id()).status();
    for (proto::FinishedOutput& output : *run.mutable_outputs()) output.clear_files();
  }
  return night;
}

}  // namespace quarry
