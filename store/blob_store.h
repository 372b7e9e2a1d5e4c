#pragma once

#include "base/file.h"
#include "store/store.h"

namespace quarry {

// A store in a folder, which any number of processes share.
class BlobStore final : public Store {
 public:
  explicit BlobStore(const fs::path& root);

  // Moves `file`, which must lie in a Scratch under scratch_root(), into the store. It is durable
  // on return.
  proto::Blob Put(const fs::path& file) const;
  // The same for a file that is known to be that blob.
  void Put(const fs::path& file, const proto::Blob& blob) const;

  // Whether it is there, at its full size.
  bool Has(const proto::Blob& blob) const override;
  void Remove(const proto::Blob& blob) const override;
  std::string Read(const proto::Blob& blob, uint64_t offset) const override;
  std::vector<proto::Blob> ListOlder(double seconds) const override;
  uint64_t FreeBytes() const override;
  std::string location() const override { return root_; }

  fs::path Path(const proto::Blob& blob) const { return root_ / "blobs" / BlobName(blob); }
  const fs::path& root() const { return root_; }
  fs::path scratch_root() const { return root_ / "scratch"; }

 private:
  fs::path root_;
};

}  // namespace quarry
