#include <rocksdb/db.h>
#include <rocksdb/write_batch.h>

#include "base/crash_point.h"
#include "base/error.h"
#include "coordinator/ledger.h"

namespace quarry {
namespace {

constexpr const char* kFormatKey = "format";

class RocksLedger final : public Ledger {
 public:
  explicit RocksLedger(fs::path folder) : folder_(std::move(folder)) {
    rocksdb::Options options;
    options.create_if_missing = true;
    options.keep_log_file_num = 2;
    options.write_buffer_size = 8 << 20;

    std::string format;
    if (fs::exists(folder_ / "CURRENT")) {
      // Opening for writing would already rewrite files.
      Check(rocksdb::DB::OpenForReadOnly(options, folder_, &database_));
      const rocksdb::Status status = database_->Get({}, kFormatKey, &format);
      if (!status.IsNotFound()) Check(status);
      database_.reset();
    }
    if (!format.empty() && format != std::to_string(kLedgerFormat)) {
      throw InputError(
          "{} is in format {}, but this quarry knows only format {}; upgrade it, or set "
          "QUARRY_HOME to another folder",
          folder_.string(), format, kLedgerFormat);
    }
    Check(rocksdb::DB::Open(options, folder_, &database_));
    if (format.empty()) RocksLedger::Commit({{kFormatKey, std::to_string(kLedgerFormat)}});
  }

  void Scan(const std::string& prefix, const std::string& from,
            const Visitor& visit) const override {
    const std::unique_ptr<rocksdb::Iterator> it(database_->NewIterator({}));
    for (it->Seek(prefix + from); it->Valid() && it->key().starts_with(prefix); it->Next()) {
      visit(it->key().ToString().substr(prefix.size()), it->value().ToString());
    }
    Check(it->status());
  }

  void Commit(const Batch& batch) override {
    rocksdb::WriteBatch writes;
    for (const auto& [key, value] : batch)
      Check(value ? writes.Put(key, *value) : writes.Delete(key));
    rocksdb::WriteOptions options;
    options.sync = true;
    CrashPoint("before-commit");
    Check(database_->Write(options, &writes));
    CrashPoint("after-commit");
  }

 private:
  void Check(const rocksdb::Status& status) const {
    if (status.ok()) return;
    throw LedgerError(
        std::format("the ledger in {} failed: {}", folder_.string(), status.ToString()));
  }

  fs::path folder_;
  std::unique_ptr<rocksdb::DB> database_;
};

}  // namespace

std::unique_ptr<Ledger> OpenRocksLedger(const fs::path& folder) {
  return std::make_unique<RocksLedger>(folder);
}

}  // namespace quarry
