#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "coordinator/plan/job_graph.h"

namespace quarry {

struct SampleRange {
  int64_t first;
  int64_t count;
};

// Ranges that begin at multiples of `unit`, and are too few to burden the scheduler. They depend
// on nothing else, so the workers cannot change a result.
std::vector<SampleRange> CutSamples(int64_t samples, int64_t unit);

// The parts of a forward pass over samples of this length.
std::vector<SampleRange> CutPass(int64_t samples, int64_t tokens);

// For labels.
inline constexpr const char* kSourceName = "the source";

// "LABEL, part 2/8", or the label alone for the only part.
std::string PartLabel(const std::string& label, size_t part, size_t parts);

}  // namespace quarry
