#include "coordinator/plan/knapsack.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <span>

namespace quarry {
namespace {

using Items = std::vector<std::vector<Option>>;

double LeastLoss(std::span<const std::vector<Option>> items, uint64_t room) {
  if (items.empty()) return 0;
  double least = INFINITY;
  for (const Option& option : items.front()) {
    if (option.size > room) continue;
    least = std::min(least, option.loss + LeastLoss(items.subspan(1), room - option.size));
  }
  return least;
}

// Losses are whole numbers, so that ties occur and sums are exact. A larger option may be worse.
Items RandomItems(std::mt19937_64& random, uint64_t largest) {
  Items items(random() % 8);
  for (std::vector<Option>& options : items) {
    options.resize(1 + random() % 4);
    for (Option& option : options)
      option = {random() % largest, static_cast<double>(random() % 50)};
    options[random() % options.size()].size = 0;
  }
  return items;
}

Option Total(const Items& items, const std::vector<size_t>& picks) {
  Option total;
  for (size_t i = 0; i < items.size(); ++i) {
    total.size += items[i].at(picks.at(i)).size;
    total.loss += items[i][picks[i]].loss;
  }
  return total;
}

TEST(Knapsack, FindsWhatBruteForceFinds) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    std::mt19937_64 random(seed);
    const Items items = RandomItems(random, 30);
    const uint64_t room = random() % 100;
    const Option total = Total(items, SolveKnapsack(items, room));
    ASSERT_LE(total.size, room) << "seed " << seed;
    ASSERT_EQ(total.loss, LeastLoss(items, room)) << "seed " << seed;
  }
}

TEST(Knapsack, WastesAtMostAStepForEachItemOfLargeSizes) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::mt19937_64 random(seed);
    Items items = RandomItems(random, 8);
    // Sums that differ by less than a step, around the edge of the room.
    constexpr uint64_t kUnit = 1'000'000'000'000;
    for (std::vector<Option>& options : items) {
      for (Option& option : options) option.size *= kUnit + random() % (kUnit / kKnapsackSteps);
    }
    const uint64_t room = (1 + random() % 20) * (kUnit + kUnit / kKnapsackSteps / 2);
    const Option total = Total(items, SolveKnapsack(items, room));
    ASSERT_LE(total.size, room) << "seed " << seed;
    ASSERT_LE(total.loss, LeastLoss(items, room - items.size() * (room / kKnapsackSteps + 1)))
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace quarry
