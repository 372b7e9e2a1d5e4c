#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/file.h"

namespace quarry {

// proto/ledger.proto lists the records of this version.
inline constexpr int kLedgerFormat = 1;

// A commit failed, so what is stored is in doubt. The coordinator must stop.
class LedgerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Durable, ordered records.
class Ledger {
 public:
  // A key without a value is deleted.
  using Batch = std::map<std::string, std::optional<std::string>>;
  using Visitor = std::function<void(const std::string& suffix, const std::string& value)>;

  virtual ~Ledger() = default;

  // Visits, in order, the keys that are `prefix` and a suffix no less than `from`.
  virtual void Scan(const std::string& prefix, const std::string& from,
                    const Visitor& visit) const = 0;

  // All or nothing, and synced on return.
  virtual void Commit(const Batch& batch) = 0;
};

// A ledger in a newer format is an InputError, and is left untouched.
std::unique_ptr<Ledger> OpenRocksLedger(const fs::path& folder);

template <typename Record>
Record ParseRecord(const std::string& bytes) {
  Record record;
  if (!record.ParseFromString(bytes)) throw LedgerError("the ledger holds a damaged record");
  return record;
}

}  // namespace quarry
