#pragma once

#include <cstdint>
#include <functional>

namespace quarry {

// Fixes the process's threads and tunes its allocator for large, short-lived tensors.
void SetUpCpu(int threads);

// Calls `task(i)` for each i below `count`, on all threads. Libraries called from a task use that
// thread alone. Callers cut work by its shape, never by the number of threads, and tasks share no
// sums, so results do not depend on the threads.
void ParallelFor(int64_t count, const std::function<void(int64_t)>& task);

// The same over rows of `width` values, taken in runs that are worth a task.
void ParallelRows(int64_t rows, int64_t width, const std::function<void(int64_t)>& row);

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace quarry
