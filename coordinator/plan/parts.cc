#include "coordinator/plan/parts.h"

#include <algorithm>
#include <format>

#include "model/sizes.h"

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

std::vector<SampleRange> CutPass(int64_t samples, int64_t tokens) {
  // A part loads the block's weights anew, which this many tokens make worth while.
  constexpr int64_t kPartTokens = 8192;
  const int64_t slice = SliceSamples(tokens);
  return CutSamples(samples, slice * std::max<int64_t>(1, kPartTokens / (slice * tokens)));
}

std::string PartLabel(const std::string& label, size_t part, size_t parts) {
  return parts == 1 ? label : std::format("{}, part {}/{}", label, part + 1, parts);
}

}  // namespace quarry
