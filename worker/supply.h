#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "proto/stage.pb.h"
#include "store/blob_store.h"
#include "store/s3_store.h"
#include "store/scratch.h"
#include "worker/cache.h"
#include "worker/lease.h"

namespace quarry {

// What a worker keeps from one job to the next.
struct Depot {
  Cache cache;
  // Files that this process has made or hashed: digest -> inode, size and time of writing.
  std::map<std::string, std::string> checked;
  std::unique_ptr<S3Store> bucket;
};

// Brings one attempt's files to this machine, each checked against its digest, and takes what it
// makes to the store. Where the store is a shared folder, it only checks.
class Supply {
 public:
  Supply(const proto::Assignment& assignment, Client& client, Depot& depot, Lease& lease);

  // Where the child is to put what it makes.
  const BlobStore& store() const { return store_; }

  // Throws DamagedBlob.
  fs::path Bring(const proto::Blob& blob);
  // From its own path if this machine has it there. An InputError if the file has changed.
  fs::path Bring(const proto::SourceFile& file);
  // The bytes themselves, which no digest covers.
  std::string Bring(const proto::PieceWanted& piece);

  // Durable on return.
  void SendState(const proto::Blob& blob);
  void Send(const proto::JobResult& result);

 private:
  void Send(const proto::Blob& blob);
  bool IsChecked(const fs::path& path, const std::string& digest);
  // Through the cache. Nothing if the bytes are others.
  std::optional<fs::path> Download(const std::string& digest, uint64_t size,
                                   const std::function<std::string(uint64_t)>& read);

  const proto::Assignment& assignment_;
  Client& client_;
  Depot& depot_;
  Lease& lease_;
  bool is_shared_;
  // The attempt's links, and its own store unless one is shared.
  std::unique_ptr<Scratch> scratch_;
  BlobStore store_;
};

}  // namespace quarry
