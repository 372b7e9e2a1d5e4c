#pragma once

#include <cstdint>
#include <string_view>

#include "stages/stage.h"

namespace quarry {

// Fixes the threads that stages use. Call once, before any stage runs.
void SetStageThreads(int threads);

// Throws if this build has no such stage, or another version of it.
Stage FindStage(std::string_view name, uint32_t version);

}  // namespace quarry
