#pragma once

#include <cstdint>
#include <string_view>

#include "stages/stage.h"
#include "worker/channel.h"

namespace quarry {

using StageFinder = std::function<Stage(std::string_view name, uint32_t version)>;

// Before a worker with a device claims a job, it waits for this: an outcome that says whether
// `open` returns or what it throws. Returns whether it did.
bool ReportOpening(const Channel& channel, const std::function<void()>& open);

// The main loop of quarry-stage: runs each assignment that arrives, puts its files in the store,
// and reports back. Returns when the worker has gone.
void HostStages(const Channel& channel, const StageFinder& find, double save_seconds);

}  // namespace quarry
