#include "coordinator/backup.h"

#include "base/error.h"

namespace quarry {

void Restore(const proto::Backup& backup, Ledger& ledger) {
  const auto& records = backup.records();
  if (!records.contains("format") || records.at("format") != std::to_string(kLedgerFormat)) {
    throw InputError(
        "that is no backup of a ledger in format {}; use one that `quarry backup` of this version "
        "wrote",
        kLedgerFormat);
  }
  ledger.Scan("run/", "", [](const std::string& id, const std::string&) {
    throw InputError(
        "the ledger has runs already, such as {}; move the folder 'ledger' in QUARRY_HOME away "
        "first",
        id);
  });
  Ledger::Batch batch(records.begin(), records.end());
  // Workers may still hold leases that were granted after the backup.
  constexpr uint64_t kUnseenTokens = uint64_t{1} << 32;
  batch["token"] = std::to_string(
      kUnseenTokens + (records.contains("token") ? std::stoull(records.at("token")) : 0));
  ledger.Commit(batch);
}

}  // namespace quarry
