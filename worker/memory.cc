#include "worker/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <system_error>

#include "base/file.h"

namespace quarry {

uint64_t MachineMemory() {
  uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    // Any group above may set the limit. One that sets none holds "max".
    for (fs::path group = line.substr(4);; group = group.parent_path()) {
      if (uint64_t limit = 0; std::ifstream("/sys/fs/cgroup" / group / "memory.max") >> limit) {
        memory = std::min(memory, limit);
      }
      if (group.empty()) break;
    }
  }
  return memory;
}

uint64_t OutOfMemoryKills() {
  std::ifstream counters("/proc/vmstat");
  uint64_t count = 0;
  for (std::string name; counters >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return 0;
}

void LimitMemory(uint64_t bytes) {
  rlimit limit{};
  getrlimit(RLIMIT_DATA, &limit);
  limit.rlim_cur = std::min<rlim_t>(bytes, limit.rlim_max);
  if (setrlimit(RLIMIT_DATA, &limit) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot limit memory");
  }
}

}  // namespace quarry
