#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "proto/service.pb.h"
#include "store/blob_store.h"
#include "store/scratch.h"

namespace quarry {

// Takes blobs into a folder, chunk by chunk, from any thread. A transfer that it has forgotten, as
// after a restart, is told to start over.
class Receiver {
 public:
  explicit Receiver(const BlobStore& store) : store_(store), scratch_(store.scratch_root()) {}

  // Throws Unavailable while the disk has no room. Bytes that are not the blob's are refused.
  proto::WriteBlobReply Write(const proto::WriteBlobRequest& request);

 private:
  struct Transfer;

  std::shared_ptr<Transfer> Find(const proto::WriteBlobRequest& request);
  void Forget(const std::string& id);

  const BlobStore& store_;
  Scratch scratch_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Transfer>> transfers_;
};

}  // namespace quarry
