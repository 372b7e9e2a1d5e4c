#include "coordinator/ledger.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "store/scratch.h"
#include "worker/save_timer.h"

namespace quarry {
namespace {

std::map<fs::path, std::string> Snapshot(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::directory_iterator(folder)) files[entry] = ReadFile(entry);
  return files;
}

TEST(RocksLedger, ScansWhatWasCommittedAfterReopening) {
  const TempFolder folder;
  OpenRocksLedger(folder.path())->Commit({{"a/1", "x"}, {"a/2", "y"}, {"a/3", "z"}, {"b/1", "w"}});
  OpenRocksLedger(folder.path())->Commit({{"a/3", std::nullopt}});
  std::vector<std::string> seen;
  OpenRocksLedger(folder.path())
      ->Scan("a/", "2", [&](const std::string& key, const std::string& value) {
        seen.push_back(key + value);
      });
  EXPECT_THAT(seen, testing::ElementsAre("2y"));
}

TEST(RocksLedger, RefusesANewerFormatUntouched) {
  const TempFolder folder;
  OpenRocksLedger(folder.path())->Commit({{"format", std::to_string(kLedgerFormat + 1)}});
  const auto before = Snapshot(folder.path());
  EXPECT_THROW(OpenRocksLedger(folder.path()), InputError);
  EXPECT_EQ(Snapshot(folder.path()), before);
}

TEST(Scratch, SweepsAbandonedFoldersOnly) {
  const TempFolder root;
  const Scratch in_use(root.path());
  fs::create_directories(root.path() / "abandoned" / "files");
  SweepScratch(root.path());
  EXPECT_TRUE(fs::exists(in_use.path()));
  EXPECT_FALSE(fs::exists(root.path() / "abandoned"));
}

TEST(SaveTimer, StretchesTheIntervalToKeepSavingUnderFivePercent) {
  SaveTimer timer(60, 0);
  EXPECT_FALSE(timer.Due(59));
  EXPECT_TRUE(timer.Due(60));
  timer.Saved(60, 61);
  EXPECT_TRUE(timer.Due(121));
  timer.Saved(121, 131);
  EXPECT_FALSE(timer.Due(320));
  EXPECT_TRUE(timer.Due(321));
}

}  // namespace
}  // namespace quarry
