// What the store holds.

#include <algorithm>

#include "base/error.h"
#include "coordinator/scheduler.h"

namespace quarry {

uint64_t Scheduler::Room() const {
  return std::min(store_.FreeBytes(),
                  std::max(options_.store_limit, jobs_.bytes()) - jobs_.bytes());
}

void Scheduler::RequireOwnStore(const proto::Plan& plan) const {
  ledger_.Scan("store", "", [&](const std::string&, const std::string& other) {
    for (const proto::Job& job : plan.jobs()) {
      const proto::JobResult* result = FindResult(job.key());
      if (result == nullptr || jobs_.InStore(*result)) continue;
      throw InputError(
          "this work is in a cluster's store; start `quarry coordinator --store {}` and use that, "
          "or set QUARRY_HOME to another folder",
          other);
    }
  });
}

void Scheduler::DropBlob(const proto::Blob& blob) {
  const auto is_it = [&](const proto::Blob& own) {
    return own.digest() == blob.digest() && own.size() == blob.size();
  };
  std::vector<std::string> keys;
  for (const auto& [key, record] : jobs_.results()) {
    if (std::ranges::any_of(record.result().files(),
                            [&](const auto& file) { return is_it(file.second); }))
      keys.push_back(key);
  }
  for (const auto& [key, attempts] : jobs_.attempts()) {
    if (attempts.has_saved_state() && is_it(attempts.saved_state())) keys.push_back(key);
  }
  for (const std::string& key : keys) {
    jobs_.DropResult(key);
    EndLease(key);
    proto::AttemptRecord attempts = jobs_.Attempts(key);
    attempts.clear_saved_state();
    jobs_.SetAttempts(key, attempts);
    NoteJob(key, "will be redone: what it stored is missing or damaged");
  }
  Settle();
}

uint64_t Scheduler::Evict(uint64_t keep_bytes) {
  const uint64_t before = jobs_.bytes();
  if (before <= keep_bytes) return 0;
  const auto is_free = [&](const std::string& key) {
    return !dormant_.contains(key) && std::ranges::none_of(active_, [&](const auto& run) {
      return run.second.graph.Has(key);
    });
  };
  std::vector<std::pair<uint64_t, std::string>> order;
  for (const auto& [key, record] : jobs_.results()) {
    if (!record.result().files().empty() && is_free(key)) order.emplace_back(record.used(), key);
  }
  // Unfinished work goes last.
  for (const auto& [key, attempts] : jobs_.attempts()) {
    if (attempts.has_saved_state() && is_free(key)) order.emplace_back(UINT64_MAX, key);
  }
  std::ranges::sort(order);
  for (const auto& [used, key] : order) {
    if (jobs_.bytes() <= keep_bytes) break;
    jobs_.DropResult(key);
    jobs_.SetAttempts(key, {});
  }
  return before - jobs_.bytes();
}

uint64_t Scheduler::Discard(const std::vector<proto::Blob>& blobs) {
  uint64_t freed = 0;
  for (const proto::Blob& blob : blobs) freed += jobs_.Discard(blob) ? blob.size() : 0;
  return freed;
}

void Scheduler::Put(const std::string& key, std::optional<std::string> value) {
  jobs_.batch()[key] = std::move(value);
}

void Scheduler::Scan(const std::string& prefix, const Ledger::Visitor& visit) {
  Commit();
  ledger_.Scan(prefix, "", visit);
}

proto::Backup Scheduler::Dump() {
  proto::Backup backup;
  Scan("", [&](const std::string& key, const std::string& value) {
    (*backup.mutable_records())[key] = value;
  });
  return backup;
}

}  // namespace quarry
