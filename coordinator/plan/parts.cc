#include "coordinator/plan/parts.h"

#include <algorithm>
#include <format>

namespace quarry {

std::vector<SampleRange> CutSamples(int64_t samples, int64_t unit) {
  constexpr int64_t kMostParts = 16;
  const int64_t size = unit * (1 + (samples - 1) / (unit * kMostParts));
  std::vector<SampleRange> ranges;
  for (int64_t first = 0; first < samples; first += size) {
    ranges.push_back({first, std::min(size, samples - first)});
  }
  return ranges;
}

std::string PartLabel(const std::string& label, size_t part, size_t parts) {
  return parts == 1 ? label : std::format("{}, part {}/{}", label, part + 1, parts);
}

}  // namespace quarry
