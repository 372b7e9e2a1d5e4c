#pragma once

#include <cstdint>
#include <string>

#include "base/file.h"

namespace quarry {

// Files that workers have downloaded or made, by digest. Those of one machine may share it. A job
// uses links of its own, so nothing that it reads can be taken from it.
class Cache {
 public:
  Cache(const fs::path& root, uint64_t limit) : root_(fs::absolute(root)), limit_(limit) {}

  // Returns false if it has no such file.
  bool Link(const std::string& digest, const fs::path& to) const;
  // Links it in, and then drops the least recently used files that are past the limit.
  void Add(const std::string& digest, const fs::path& from) const;
  void Trim(uint64_t limit) const;

  // On the same file system.
  fs::path scratch_root() const { return root_ / "scratch"; }

 private:
  fs::path root_;
  uint64_t limit_;
};

}  // namespace quarry
