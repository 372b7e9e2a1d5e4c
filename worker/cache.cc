#include "worker/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <map>

namespace quarry {
namespace {

// Mounts differ on when reading sets this time.
void MarkUsed(const fs::path& path) {
  const std::array<timespec, 2> times = {{{0, UTIME_NOW}, {0, UTIME_OMIT}}};
  utimensat(AT_FDCWD, path.c_str(), times.data(), 0);
}

}  // namespace

bool Cache::Link(const std::string& digest, const fs::path& to) const {
  std::error_code missing;
  fs::create_hard_link(root_ / "files" / digest, to, missing);
  if (!missing) MarkUsed(to);
  return !missing;
}

void Cache::Add(const std::string& digest, const fs::path& from) const {
  const fs::path path = root_ / "files" / digest;
  fs::create_directories(path.parent_path());
  // Another worker may be adding the same.
  std::error_code ignored;
  fs::remove(path, ignored);
  fs::create_hard_link(from, path, ignored);
  MarkUsed(path);
  Trim(limit_);
}

void Cache::Trim(uint64_t limit) const {
  std::multimap<std::pair<int64_t, int64_t>, std::pair<fs::path, uint64_t>, std::greater<>> by_use;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "files", ignored)) {
    struct stat status{};
    if (stat(entry.path().c_str(), &status) != 0) continue;
    by_use.emplace(std::pair(status.st_atim.tv_sec, status.st_atim.tv_nsec),
                   std::pair(entry.path(), status.st_size));
  }
  uint64_t bytes = 0;
  for (const auto& [used, file] : by_use) {
    if (file.second <= limit - bytes) {
      bytes += file.second;
    } else {
      fs::remove(file.first, ignored);
    }
  }
}

}  // namespace quarry
