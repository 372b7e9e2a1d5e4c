#pragma once

#include <set>
#include <string>

#include "coordinator/receiver.h"

namespace quarry {

// Submitters' files: blobs, and folders of links that give them their names.
class Uploads {
 public:
  explicit Uploads(const fs::path& root) : store_(root), receiver_(store_) {}

  Receiver& receiver() { return receiver_; }

  // Returns the path that stands in for the submitter's. Names that would leave the folder, and
  // blobs that have not come, are InputErrors.
  fs::path Place(const proto::Upload& upload);

  bool Holds(const std::string& path) const {
    return path.starts_with((store_.root() / "named/").string());
  }

  // Removes what has not been placed or written for this long, unless a path in `used` needs it.
  // Returns the bytes freed.
  uint64_t Collect(const std::set<std::string>& used, double seconds);

 private:
  BlobStore store_;
  Receiver receiver_;
  std::mutex mutex_;
};

}  // namespace quarry
