#pragma once

#include <cstddef>
#include <functional>

namespace quarry {

// Those that this process may use.
int Cores();

// Calls `task(i)` for each i below `count`, on up to 16 of those. For work on files, in processes
// that compute nothing. After a task throws, no more begin.
void ForEachOnCores(size_t count, const std::function<void(size_t)>& task);

}  // namespace quarry
