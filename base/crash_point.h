#pragma once

#include <string_view>

namespace quarry {

// Marks a side of a durable step, for tests. With QUARRY_CRASH_AT=NAME:N:FILE, the first process to
// pass NAME for the N-th time creates FILE and kills itself.
void CrashPoint(std::string_view name);

}  // namespace quarry
