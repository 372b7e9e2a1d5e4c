#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/ledger.h"
#include "coordinator/run_graph.h"
#include "proto/ledger.pb.h"
#include "store/store.h"

namespace quarry {

// What is known of each job key, whichever run wants it: its result, or the attempts so far.
// Changes show at once and become durable at Commit, which then deletes the blobs that they left
// without a reference. So a crash can leak a blob, but never leaves a reference to a missing one.
class JobTable {
 public:
  // `changed` hears of each key whose state may have changed.
  JobTable(Ledger& ledger, const Store& store, std::function<void(const std::string& key)> changed);

  JobState State(const std::string& key) const;

  // Null if there is none.
  const proto::ResultRecord* Result(const std::string& key) const;
  // Also ends the job's attempts.
  void SetResult(const std::string& key, const proto::ResultRecord& record);
  void DropResult(const std::string& key);
  void MarkUsed(const std::string& key, uint64_t when);
  const std::unordered_map<std::string, proto::ResultRecord>& results() const { return results_; }

  // Deletes the blob unless a record refers to it, and returns whether it will.
  bool Discard(const proto::Blob& blob);
  // Of all that records refer to.
  uint64_t bytes() const { return bytes_; }

  bool InStore(const proto::JobResult& result) const;
  // Drops the result if one of its blobs is missing, so that it is computed again.
  void Revalidate(const std::string& key);

  // Empty before the first.
  const proto::AttemptRecord& Attempts(const std::string& key) const;
  void SetAttempts(const std::string& key, const proto::AttemptRecord& record);
  const std::unordered_map<std::string, proto::AttemptRecord>& attempts() const {
    return attempts_;
  }

  // For other records that belong in the same commit.
  Ledger::Batch& batch() { return batch_; }
  void Commit();

 private:
  void Retain(const proto::Blob& blob);
  void Release(const proto::Blob& blob);

  Ledger& ledger_;
  const Store& store_;
  std::function<void(const std::string&)> changed_;
  std::unordered_map<std::string, proto::ResultRecord> results_;
  std::unordered_map<std::string, proto::AttemptRecord> attempts_;
  // By digest.
  std::unordered_map<std::string, int> references_;
  uint64_t bytes_ = 0;
  std::vector<proto::Blob> released_;
  Ledger::Batch batch_;
};

}  // namespace quarry
