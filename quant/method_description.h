#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>

#include "model/layers.h"
#include "quant/grid.h"

namespace quarry {

// What a method does where the recipe is silent.
struct MethodSettings {
  // Gradient steps, and the samples in each.
  uint32_t iterations = 0;
  uint32_t batch_size = 0;
  // Zero: all blocks.
  uint32_t chain = 0;
};

// A recipe's `effort` is from 1 to this.
inline constexpr uint32_t kMaxEffort = 3;

// What the planner knows of a method.
struct MethodDescription {
  std::string_view name;
  // Rises whenever the same settings would give other codes.
  uint32_t version = 1;
  // Which of TuningProblem's activations it reads.
  bool reads_hidden = false;
  bool reads_clean = false;
  bool reads_target = false;
  // Null if it takes no steps.
  MethodSettings (*defaults)(int bits, uint32_t effort) = nullptr;
  // For estimates: forward passes over the calibration data, besides its steps.
  double passes = 0;
  bool integers_only = false;
  // It yields no codes, but the importance of each input, for a format's own encoders.
  bool weighs = false;
};

std::span<const MethodDescription> AllMethods();
// With "auto".
std::vector<std::string> MethodNames();
// Resolves `auto`. An unknown name is an InputError.
const MethodDescription& FindMethod(std::string_view name);

struct TuningEstimate {
  double cost = 0;
  uint64_t memory_bytes = 0;
  uint64_t scratch_bytes = 0;
  uint64_t result_bytes = 0;
};

struct Workload {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t iterations = 0;
  int64_t batch_size = 0;
};

// `grids` are by index of LayerSet.
TuningEstimate EstimateTuning(const MethodDescription& method, const Architecture& architecture,
                              const Unit& unit, const std::map<int, Grid>& grids,
                              const Workload& work);

}  // namespace quarry
