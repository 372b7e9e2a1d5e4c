#pragma once

#include <cstdint>
#include <vector>

namespace quarry {

struct Option {
  uint64_t size = 0;
  double loss = 0;
};

// Sizes are told apart to one part in this many of the room.
inline constexpr uint64_t kKnapsackSteps = 1 << 15;

// Picks one option of each item, for the least loss in at most `room`. Each item must have one of
// size zero. The choice is the best one if the room is under kKnapsackSteps, and otherwise at least
// as good as any that leaves one such step free for each item.
std::vector<size_t> SolveKnapsack(const std::vector<std::vector<Option>>& items, uint64_t room);

}  // namespace quarry
