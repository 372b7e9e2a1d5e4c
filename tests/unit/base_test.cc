#include <gtest/gtest.h>

#include <system_error>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "base/text.h"

namespace quarry {
namespace {

TEST(File, ReadingPastTheEndFails) {
  const TempFolder folder;
  WriteFile(folder.path() / "a", "abc");
  std::vector<std::byte> bytes(3);
  EXPECT_THROW(File::Open(folder.path() / "a").Read(1, bytes), std::system_error);
}

TEST(Hasher, MatchesPublishedVectorsAcrossChunks) {
  const TempFolder folder;
  WriteFile(folder.path() / "a", std::string(1'000'000, 'a'));
  EXPECT_EQ(Hasher().UpdateFromFile(folder.path() / "a").Finish(),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  EXPECT_EQ(Hasher(Hasher::Kind::kSha1).Update("abc").Finish(),
            "a9993e364706816aba3e25717850c26c9cd0d89d");
}

TEST(Text, NearestForgivesCaseAndSwaps) {
  const std::vector<std::string> keys = {"scheme", "seed", "group_size"};
  EXPECT_EQ(Nearest("SCHMEE", keys), "scheme");
  EXPECT_EQ(Nearest("groupsize", keys), "group_size");
}

TEST(Text, BytesRoundIntoTheNextUnit) {
  EXPECT_EQ(FormatBytes(999), "999 B");
  EXPECT_EQ(FormatBytes(999'700), "1.0 MB");
  EXPECT_EQ(FormatBytes(269'060'552), "269 MB");
}

}  // namespace
}  // namespace quarry
