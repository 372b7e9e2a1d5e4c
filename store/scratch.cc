#include "store/scratch.h"

#include <fcntl.h>

namespace quarry {
namespace {

constexpr const char* kLockName = ".lock";

File OpenLock(const fs::path& folder) { return {folder / kLockName, O_RDWR | O_CREAT}; }

// The returned lock keeps others from sweeping a folder that is not yet marked as in use.
File Sweep(const fs::path& root) {
  fs::create_directories(root);
  File lock = OpenLock(root);
  lock.Lock();
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    try {
      if (entry.is_directory() && OpenLock(entry).TryLock()) fs::remove_all(entry);
    } catch (const std::system_error&) {
      continue;  // Its owner is removing it at this moment.
    }
  }
  return lock;
}

}  // namespace

Scratch::Scratch(const fs::path& root) {
  const File lock = Sweep(root);
  path_ = folder_.emplace(root).path();
  in_use_.emplace(OpenLock(path_)).Lock();
}

void SweepScratch(const fs::path& root) { Sweep(root); }

}  // namespace quarry
