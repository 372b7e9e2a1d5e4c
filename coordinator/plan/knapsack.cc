#include "coordinator/plan/knapsack.h"

#include <cmath>

namespace quarry {
namespace {

// How a choice for the items so far follows from one for all but the last of them.
struct Link {
  uint16_t earlier = 0;
  uint16_t option = 0;
};
static_assert(kKnapsackSteps <= UINT16_MAX);

}  // namespace

std::vector<size_t> SolveKnapsack(const std::vector<std::vector<Option>>& items, uint64_t room) {
  const uint64_t step = room / kKnapsackSteps + 1;
  // The choices that no smaller one beats, at most one in each step, by rising size.
  std::vector<Option> front = {{}};
  std::vector<std::vector<Link>> links;
  for (const std::vector<Option>& options : items) {
    std::vector<std::pair<Option, Link>> best(room / step + 1, {{0, INFINITY}, {}});
    for (size_t earlier = 0; earlier < front.size(); ++earlier) {
      for (size_t option = 0; option < options.size(); ++option) {
        const Option sum{front[earlier].size + options[option].size,
                         front[earlier].loss + options[option].loss};
        if (sum.size > room || sum.loss >= best[sum.size / step].first.loss) continue;
        best[sum.size / step] = {sum,
                                 {static_cast<uint16_t>(earlier), static_cast<uint16_t>(option)}};
      }
    }
    front.clear();
    links.emplace_back();
    for (double least = INFINITY; const auto& [sum, link] : best) {
      if (sum.loss >= least) continue;
      least = sum.loss;
      front.push_back(sum);
      links.back().push_back(link);
    }
  }
  std::vector<size_t> picks(items.size());
  for (size_t item = items.size(), place = front.size() - 1; item-- > 0;) {
    picks[item] = links[item].at(place).option;
    place = links[item][place].earlier;
  }
  return picks;
}

}  // namespace quarry
