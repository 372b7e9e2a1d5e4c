#pragma once

#include <cstddef>
#include <functional>

namespace quarry {

// Those that this process may use.
int Cores();

// Calls `task(i)` for each i below `count`, on up to `limit` threads. After a task throws, no more
// begin.
void ForEachOnThreads(size_t count, size_t limit, const std::function<void(size_t)>& task);

// The same on up to 16 cores. For work on files, in processes that compute nothing.
void ForEachOnCores(size_t count, const std::function<void(size_t)>& task);

}  // namespace quarry
