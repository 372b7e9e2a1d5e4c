#pragma once

#include <map>
#include <string>

#include "coordinator/scheduler.h"
#include "proto/watch.pb.h"

namespace quarry {

// The watches' part of the ledger. A release shares its commit with the start of its run.

// By name.
std::map<std::string, proto::WatchRecord> ReadWatches(Scheduler& scheduler);
void WriteWatch(Scheduler& scheduler, const proto::WatchRecord& record);
// With its releases.
void EraseWatch(Scheduler& scheduler, const std::string& watch);

// By model id.
using Releases = std::map<std::string, proto::Release>;
Releases ReadReleases(Scheduler& scheduler, const std::string& watch);
void WriteRelease(Scheduler& scheduler, const std::string& watch, const std::string& model,
                  const proto::Release& release);

// Fills in how each of its runs stands, without their files.
proto::Night WithRuns(const Scheduler& scheduler, proto::Night night);

}  // namespace quarry
