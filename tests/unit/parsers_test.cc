// `./dev fuzz` searches the same parsers for longer, and with guidance.

#include "tests/fuzz/parsers.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"

namespace quarry {
namespace {

// Any other exception fails the test.
bool Accepts(const Parser& parser, const std::string& bytes) {
  SCOPED_TRACE(parser.name + ": " + bytes);
  try {
    parser.read(bytes);
    return true;
  } catch (const InputError&) {
    return false;
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
    return false;
  }
}

TEST(Parsers, AcceptTheirSeeds) {
  for (const Parser& parser : AllParsers()) {
    for (const std::string& seed : parser.seeds) {
      try {
        parser.read(seed);
      } catch (const std::exception& error) {
        ADD_FAILURE() << parser.name << ": " << error.what();
      }
    }
  }
}

TEST(Parsers, AcceptOrRefuseTheirSeedsWithPartsMoved) {
  for (const Parser& parser : AllParsers()) {
    std::mt19937 random(parser.name.size());
    int refused = 0;
    for (int round = 0; round < 200; ++round) {
      std::string bytes = parser.seeds[random() % parser.seeds.size()];
      const size_t from = random() % bytes.size();
      const std::string part = bytes.substr(from, random() % 12);
      const size_t to = random() % bytes.size();
      refused += Accepts(parser, bytes.replace(to, random() % 12, part)) ? 0 : 1;
    }
    EXPECT_GT(refused, 0) << parser.name;
  }
}

// Each once took all memory.
TEST(Parsers, RefuseAStrayComma) {
  for (const auto& [parser, bytes] : {std::pair("recipe", ", name: x"),
                                      {"recipe", "{model: a/b},"},
                                      {"watch", "!a,b"},
                                      {"setting", R"(quantize.skip="a","b")"}}) {
    EXPECT_THAT([&] { FindParser(parser).read(bytes); },
                testing::ThrowsMessage<InputError>(testing::HasSubstr("stray comma")));
  }
}

}  // namespace
}  // namespace quarry
