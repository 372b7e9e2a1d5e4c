#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stages/description.h"

namespace quarry {

// Input name -> job key.
using JobInputs = std::map<std::string, std::string>;

// The keys of the jobs that make one input, each for a range of its samples, blocks or experts.
using Parts = std::vector<std::string>;

// Makes `parts` the input `name`.
inline void AddParts(JobInputs& inputs, const std::string& name, const Parts& parts) {
  for (size_t part = 0; part < parts.size(); ++part) inputs[PartName(name, part)] = parts[part];
}

// All of a job but its stage and settings; see proto::Job.
struct JobSpec {
  std::string label;
  JobInputs inputs;
  std::vector<std::string> after;
  bool transient = false;
  double cost = 0;
  uint64_t memory_bytes = 0;
  uint64_t result_bytes = 0;
  uint64_t scratch_bytes = 0;
  uint64_t source_bytes = 0;
};

// What reading, hashing and storing this many bytes costs, in operations.
inline double CopyCost(uint64_t bytes) {
  constexpr double kCostPerByte = 300;
  return kCostPerByte * static_cast<double>(bytes);
}

}  // namespace quarry
