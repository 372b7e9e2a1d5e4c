#include "coordinator/job_table.h"

#include <algorithm>
#include <utility>

namespace quarry {

JobTable::JobTable(Ledger& ledger, const BlobStore& store) : ledger_(ledger), store_(store) {
  ledger.Scan("result/", "", [&](const std::string& key, const std::string& value) {
    const auto& record = results_[key] = ParseRecord<proto::ResultRecord>(value);
    for (const auto& [name, blob] : record.result().files()) Retain(blob);
  });
  ledger.Scan("attempt/", "", [&](const std::string& key, const std::string& value) {
    Retain((attempts_[key] = ParseRecord<proto::AttemptRecord>(value)).saved_state());
  });
}

const proto::ResultRecord* JobTable::Result(const std::string& key) const {
  const auto found = results_.find(key);
  return found == results_.end() ? nullptr : &found->second;
}

void JobTable::SetResult(const std::string& key, const proto::ResultRecord& record) {
  DropResult(key);
  SetAttempts(key, {});
  for (const auto& [name, blob] : record.result().files()) Retain(blob);
  results_[key] = record;
  batch_["result/" + key] = record.SerializeAsString();
}

void JobTable::DropResult(const std::string& key) {
  const auto node = results_.extract(key);
  if (!node) return;
  for (const auto& [name, blob] : node.mapped().result().files()) Release(blob);
  batch_["result/" + key] = std::nullopt;
}

void JobTable::Discard(const proto::JobResult& result) {
  for (const auto& [name, blob] : result.files()) {
    if (store_.Has(blob)) released_.push_back(blob);
  }
}

bool JobTable::InStore(const proto::JobResult& result) const {
  return std::ranges::all_of(result.files(), [&](auto& file) { return store_.Has(file.second); });
}

void JobTable::Revalidate(const std::string& key) {
  const proto::ResultRecord* record = Result(key);
  if (record != nullptr && !InStore(record->result())) DropResult(key);
}

proto::AttemptRecord JobTable::Attempts(const std::string& key) const {
  const auto found = attempts_.find(key);
  return found == attempts_.end() ? proto::AttemptRecord() : found->second;
}

void JobTable::SetAttempts(const std::string& key, const proto::AttemptRecord& record) {
  Retain(record.saved_state());
  if (const auto old = attempts_.extract(key)) {
    Release(old.mapped().saved_state());
    batch_["attempt/" + key] = std::nullopt;
  }
  if (record.ByteSizeLong() == 0) return;
  attempts_[key] = record;
  batch_["attempt/" + key] = record.SerializeAsString();
}

void JobTable::Commit() {
  if (!batch_.empty()) ledger_.Commit(std::exchange(batch_, {}));
  for (const proto::Blob& blob : std::exchange(released_, {})) {
    if (!references_.contains(blob.digest())) store_.Remove(blob);
  }
}

void JobTable::Retain(const proto::Blob& blob) {
  if (!blob.digest().empty()) ++references_[blob.digest()];
}

void JobTable::Release(const proto::Blob& blob) {
  if (blob.digest().empty() || --references_[blob.digest()] > 0) return;
  references_.erase(blob.digest());
  released_.push_back(blob);
}

}  // namespace quarry
