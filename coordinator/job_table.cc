#include "coordinator/job_table.h"

#include <algorithm>
#include <utility>

namespace quarry {

JobTable::JobTable(Ledger& ledger, const Store& store,
                   std::function<void(const std::string&)> changed)
    : ledger_(ledger), store_(store), changed_(std::move(changed)) {
  ledger.Scan("result/", "", [&](const std::string& key, const std::string& value) {
    const auto& record = results_[key] = ParseRecord<proto::ResultRecord>(value);
    for (const auto& [name, blob] : record.result().files()) Retain(blob);
  });
  ledger.Scan("attempt/", "", [&](const std::string& key, const std::string& value) {
    Retain((attempts_[key] = ParseRecord<proto::AttemptRecord>(value)).saved_state());
  });
}

JobState JobTable::State(const std::string& key) const {
  const proto::AttemptRecord& attempts = Attempts(key);
  return {results_.contains(key), attempts.token() != 0, !attempts.parked().empty()};
}

const proto::ResultRecord* JobTable::Result(const std::string& key) const {
  const auto found = results_.find(key);
  return found == results_.end() ? nullptr : &found->second;
}

void JobTable::SetResult(const std::string& key, const proto::ResultRecord& record) {
  DropResult(key);
  for (const auto& [name, blob] : record.result().files()) Retain(blob);
  results_[key] = record;
  batch_["result/" + key] = record.SerializeAsString();
  SetAttempts(key, {});
}

void JobTable::DropResult(const std::string& key) {
  const auto node = results_.extract(key);
  if (!node) return;
  for (const auto& [name, blob] : node.mapped().result().files()) Release(blob);
  batch_["result/" + key] = std::nullopt;
  changed_(key);
}

void JobTable::MarkUsed(const std::string& key, uint64_t when) {
  const auto found = results_.find(key);
  if (found == results_.end() || found->second.used() == when) return;
  found->second.set_used(when);
  batch_["result/" + key] = found->second.SerializeAsString();
}

bool JobTable::Discard(const proto::Blob& blob) {
  if (references_.contains(blob.digest())) return false;
  released_.push_back(blob);
  return true;
}

bool JobTable::InStore(const proto::JobResult& result) const {
  return std::ranges::all_of(result.files(), [&](auto& file) { return store_.Has(file.second); });
}

void JobTable::Revalidate(const std::string& key) {
  const proto::ResultRecord* record = Result(key);
  if (record != nullptr && !InStore(record->result())) DropResult(key);
}

const proto::AttemptRecord& JobTable::Attempts(const std::string& key) const {
  const auto found = attempts_.find(key);
  return found == attempts_.end() ? proto::AttemptRecord::default_instance() : found->second;
}

void JobTable::SetAttempts(const std::string& key, const proto::AttemptRecord& record) {
  Retain(record.saved_state());
  if (const auto old = attempts_.extract(key)) {
    Release(old.mapped().saved_state());
    batch_["attempt/" + key] = std::nullopt;
  }
  if (record.ByteSizeLong() > 0) {
    attempts_[key] = record;
    batch_["attempt/" + key] = record.SerializeAsString();
  }
  changed_(key);
}

void JobTable::Commit() {
  if (!batch_.empty()) ledger_.Commit(std::exchange(batch_, {}));
  for (const proto::Blob& blob : std::exchange(released_, {})) {
    if (!references_.contains(blob.digest())) store_.Remove(blob);
  }
}

void JobTable::Retain(const proto::Blob& blob) {
  if (!blob.digest().empty() && ++references_[blob.digest()] == 1) bytes_ += blob.size();
}

void JobTable::Release(const proto::Blob& blob) {
  if (blob.digest().empty() || --references_[blob.digest()] > 0) return;
  references_.erase(blob.digest());
  bytes_ -= blob.size();
  released_.push_back(blob);
}

}  // namespace quarry
