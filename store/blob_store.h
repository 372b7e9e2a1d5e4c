#pragma once

#include <cstdint>

#include "base/file.h"
#include "proto/job.pb.h"

namespace quarry {

// Immutable files named by their SHA-256, in a folder that any number of processes share.
class BlobStore {
 public:
  explicit BlobStore(const fs::path& root);

  // Moves `file`, which must lie in a Scratch under scratch_root(), into the store. It is durable
  // on return.
  proto::Blob Put(const fs::path& file) const;

  // Whether it is there, at its full size.
  bool Has(const proto::Blob& blob) const;

  // Throws unless the digest is well-formed.
  fs::path Path(const proto::Blob& blob) const;
  void Remove(const proto::Blob& blob) const;

  uint64_t FreeBytes() const;
  const fs::path& root() const { return root_; }
  fs::path scratch_root() const { return root_ / "scratch"; }

 private:
  fs::path root_;
};

}  // namespace quarry
