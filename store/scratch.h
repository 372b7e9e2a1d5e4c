#pragma once

#include <optional>

#include "base/file.h"

namespace quarry {

// A working folder under `root` that is removed on destruction or, if its process is killed, by
// the next Scratch or SweepScratch there.
class Scratch {
 public:
  explicit Scratch(const fs::path& root);

  const fs::path& path() const { return path_; }

 private:
  std::optional<File> in_use_;
  std::optional<TempFolder> folder_;
  fs::path path_;
};

void SweepScratch(const fs::path& root);

}  // namespace quarry
