#include "base/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace quarry {

int Cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

void ForEachOnThreads(size_t count, size_t limit, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    try {
      for (size_t i = 0; (i = next++) < count;) task(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> threads(std::min(count, limit));
  for (std::future<void>& thread : threads) thread = std::async(std::launch::async, work);
  for (std::future<void>& thread : threads) thread.get();
}

void ForEachOnCores(size_t count, const std::function<void(size_t)>& task) {
  ForEachOnThreads(count, std::min(Cores(), 16), task);
}

}  // namespace quarry
