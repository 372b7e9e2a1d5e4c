#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#include "proto/job.pb.h"

namespace quarry {

// Blobs travel in chunks of this size.
inline constexpr uint64_t kChunkBytes = 2 << 20;

// Makes one step of a transfer, and may repeat it while it throws Unavailable.
using Persister = std::function<void(const std::function<void()>& step)>;

// A blob is missing, or its bytes are not those of its digest.
class DamagedBlob : public std::runtime_error {
 public:
  explicit DamagedBlob(const proto::Blob& blob)
      : std::runtime_error("the stored blob " + blob.digest() + " is missing or damaged"),
        blob_(std::make_shared<proto::Blob>(blob)) {}

  const proto::Blob& blob() const { return *blob_; }

 private:
  std::shared_ptr<const proto::Blob> blob_;
};

// Immutable blobs, named by their SHA-256. Any thread may call it.
class Store {
 public:
  virtual ~Store() = default;

  // Neither waits for a network. Where only that could tell, a blob counts as there, and is found
  // to be missing when it is read.
  virtual bool Has(const proto::Blob& blob) const = 0;
  virtual void Remove(const proto::Blob& blob) const = 0;

  // Some of the bytes from `offset` on. Throws DamagedBlob if it is missing, or Unavailable.
  virtual std::string Read(const proto::Blob& blob, uint64_t offset) const = 0;
  // Those written more than `seconds` ago.
  virtual std::vector<proto::Blob> ListOlder(double seconds) const = 0;

  virtual uint64_t FreeBytes() const = 0;
  // A folder, or s3://BUCKET/PREFIX.
  virtual std::string location() const = 0;
};

// Throws unless the digest is well-formed.
const std::string& BlobName(const proto::Blob& blob);

// Reads all of it. Throws Unavailable if it cannot tell.
bool IsIntact(const Store& store, const proto::Blob& blob);

}  // namespace quarry
