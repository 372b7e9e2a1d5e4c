#pragma once

#include "coordinator/ledger.h"

namespace quarry {

// For simulations and tests.
class MemoryLedger final : public Ledger {
 public:
  void Scan(const std::string& prefix, const std::string& from,
            const Visitor& visit) const override {
    for (auto it = records_.lower_bound(prefix + from);
         it != records_.end() && it->first.starts_with(prefix); ++it) {
      visit(it->first.substr(prefix.size()), it->second);
    }
  }

  void Commit(const Batch& batch) override {
    for (const auto& [key, value] : batch) {
      records_.erase(key);
      if (value) records_[key] = *value;
    }
  }

 private:
  std::map<std::string, std::string> records_;
};

}  // namespace quarry
