#pragma once

#include <cstdint>
#include <vector>

namespace quarry {

// A Fenwick tree: both operations take logarithmic time. Sums wrap, so a change may be negative.
class PrefixSums {
 public:
  explicit PrefixSums(size_t size) : sums_(size) {}

  void Add(size_t index, uint64_t change) {
    for (; index < sums_.size(); index |= index + 1) sums_[index] += change;
  }

  uint64_t Before(size_t end) const {
    uint64_t sum = 0;
    for (; end > 0; end &= end - 1) sum += sums_[end - 1];
    return sum;
  }

 private:
  std::vector<uint64_t> sums_;
};

}  // namespace quarry
