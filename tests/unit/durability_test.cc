// A killed process leaves its page cache behind, so only the system calls show what is durable.

#include <gmock/gmock.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "coordinator/ledger.h"
#include "store/blob_store.h"

namespace {

std::mutex calls_mutex;
std::vector<quarry::fs::path> synced;

int Sync(int descriptor, int call) {
  std::error_code ignored;
  const std::scoped_lock lock(calls_mutex);
  synced.push_back(
      quarry::fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored));
  return static_cast<int>(syscall(call, descriptor));
}

std::vector<quarry::fs::path> TakeSynced() {
  const std::scoped_lock lock(calls_mutex);
  return std::exchange(synced, {});
}

}  // namespace

// These take the place of the C library's, in RocksDB too.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int fsync(int descriptor) { return Sync(descriptor, SYS_fsync); }
extern "C" int fdatasync(int descriptor) { return Sync(descriptor, SYS_fdatasync); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace quarry {
namespace {

TEST(Durability, ABlobIsSyncedBeforeItIsNamedAndItsFolderAfter) {
  const TempFolder folder;
  const BlobStore store(fs::canonical(folder.path()));
  WriteFile(store.root() / "new", "bytes");
  TakeSynced();
  store.Put(store.root() / "new");
  EXPECT_THAT(TakeSynced(), testing::ElementsAre(store.root() / "new", store.root() / "blobs"));
}

TEST(Durability, ACommitSyncsTheLedgersLog) {
  const TempFolder folder;
  const auto ledger = OpenRocksLedger(folder.path());
  TakeSynced();
  ledger->Commit({{"key", "value"}});
  EXPECT_EQ(std::ranges::count(TakeSynced(), ".log",
                               [](const fs::path& path) { return path.extension(); }),
            1);
}

}  // namespace
}  // namespace quarry
