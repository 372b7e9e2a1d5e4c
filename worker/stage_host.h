#pragma once

#include <cstdint>
#include <string_view>

#include "stages/stage.h"
#include "worker/channel.h"

namespace quarry {

using StageFinder = Stage (*)(std::string_view name, uint32_t version);

// The main loop of quarry-stage: runs each assignment that arrives, puts its files in the store,
// and reports back. Returns when the worker has gone.
void HostStages(const Channel& channel, StageFinder find, double save_seconds);

}  // namespace quarry
