#pragma once

#include <cstdint>
#include <string_view>

#include "model/architecture.h"

namespace quarry {

// What the planner knows of a method.
struct MethodDescription {
  std::string_view name;
  // Rises whenever the same settings would give other codes.
  uint32_t version = 1;
  bool needs_data = true;
  // Defaults. Zero iterations or batch size: the method has no use for it. Zero chain: all blocks.
  uint32_t iterations = 0;
  uint32_t batch_size = 0;
  uint32_t chain = 0;
  // For estimates: forward passes over the calibration data, besides its steps, and memory.
  double passes = 0;
  double bytes_per_weight = 0;
};

// Resolves `auto` by the bit width. An unknown name is an InputError.
const MethodDescription& FindMethod(std::string_view name, int bits);

struct TuningEstimate {
  double cost = 0;
  uint64_t memory_bytes = 0;
  uint64_t scratch_bytes = 0;
};

TuningEstimate EstimateTuning(const MethodDescription& method, const Architecture& architecture,
                              int64_t samples, int64_t tokens, int64_t iterations,
                              int64_t batch_size);

}  // namespace quarry
