#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/ledger.h"
#include "proto/ledger.pb.h"
#include "store/blob_store.h"

namespace quarry {

// What is known of each job key, whichever run wants it: its result, or the attempts so far.
// Changes show at once and become durable at Commit, which then deletes the blobs that they left
// without a reference. So a crash can leak a blob, but never leaves a reference to a missing one.
class JobTable {
 public:
  JobTable(Ledger& ledger, const BlobStore& store);

  // Null if there is none.
  const proto::ResultRecord* Result(const std::string& key) const;
  // Also ends the job's attempts.
  void SetResult(const std::string& key, const proto::ResultRecord& record);
  void DropResult(const std::string& key);
  // For a result that is not recorded.
  void Discard(const proto::JobResult& result);

  bool InStore(const proto::JobResult& result) const;
  // Drops the result if one of its blobs is missing, so that it is computed again.
  void Revalidate(const std::string& key);

  // Empty before the first.
  proto::AttemptRecord Attempts(const std::string& key) const;
  void SetAttempts(const std::string& key, const proto::AttemptRecord& record);
  const std::map<std::string, proto::AttemptRecord>& attempts() const { return attempts_; }

  // For other records that belong in the same commit.
  Ledger::Batch& batch() { return batch_; }
  void Commit();

 private:
  void Retain(const proto::Blob& blob);
  void Release(const proto::Blob& blob);

  Ledger& ledger_;
  const BlobStore& store_;
  std::unordered_map<std::string, proto::ResultRecord> results_;
  std::map<std::string, proto::AttemptRecord> attempts_;
  // By digest.
  std::unordered_map<std::string, int> references_;
  std::vector<proto::Blob> released_;
  Ledger::Batch batch_;
};

}  // namespace quarry
