#include "quant/method_description.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "model/sizes.h"
#include "quant/quantized_layer.h"

namespace quarry {
namespace {

// AutoRound's own settings, and at the most effort its steps for its best results.
MethodSettings SignRoundSettings(int /*bits*/, uint32_t effort) {
  constexpr std::array<uint32_t, kMaxEffort> kSteps = {200, 500, 1000};
  return {kSteps.at(effort - 1), 8, 0};
}

// docs/performance.md has the measurements behind these.
MethodSettings RefitSettings(int bits, uint32_t effort) {
  if (effort == 1) return {bits == 2 ? 100U : 0U, 2, 2};
  if (effort == 2) return {bits == 2 ? 100U : 0U, 2, 0};
  return {200, 4, 0};
}

constexpr std::array kMethods = {
    MethodDescription{.name = "autoround",
                      .version = 2,
                      .reads_hidden = true,
                      .reads_target = true,
                      .defaults = SignRoundSettings},
    MethodDescription{.name = "gptq", .version = 2, .reads_hidden = true, .passes = 1.9},
    MethodDescription{.name = "imatrix", .reads_hidden = true, .weighs = true},
    MethodDescription{.name = "kquant", .integers_only = true},
    MethodDescription{.name = "refit",
                      .version = 2,
                      .reads_hidden = true,
                      .reads_clean = true,
                      .reads_target = true,
                      .defaults = RefitSettings,
                      .passes = 3},
    MethodDescription{.name = "rtn"},
};

constexpr double kCostPerWeight = 500;

// Of a unit that is a Block.
TuningEstimate EstimateBlock(const MethodDescription& method, const Architecture& a,
                             const Unit& unit, const std::map<int, Grid>& grids,
                             const Workload& work) {
  constexpr double kPassesPerStep = 1.7;
  const std::vector<LayerSet> sets = LayerSets(a, unit);
  int64_t tuned = 0;
  int64_t solving = 0;
  int64_t widest = 0;
  for (const auto& [set, grid] : grids) {
    const int64_t inputs = sets[set].inputs;
    tuned += sets[set].weights();
    // A Hessian and two copies, or one copy with the weights before and after their fit.
    solving =
        std::max({solving, 12 * inputs * inputs, 4 * inputs * inputs + 9 * sets[set].weights()});
    widest = std::max(widest, inputs);
  }
  const double passes = method.passes * static_cast<double>(work.samples) +
                        kPassesPerStep * static_cast<double>(work.iterations * work.batch_size);
  TuningEstimate estimate{kCostPerWeight * static_cast<double>(tuned * (1 + work.iterations)) +
                          passes * ForwardCost(a, unit, work.tokens)};
  const int64_t all = UnitWeights(a, unit);
  if (method.passes > 0) estimate.memory_bytes = 6 * all + solving;
  if (work.iterations > 0) {
    const int64_t state = (method.passes > 0 ? 20 : 16) * tuned + 4 * (all - tuned);
    estimate.memory_bytes = std::max<uint64_t>(estimate.memory_bytes, state);
  }
  // Steps keep all from the first tuned set on, and one set's gradients at a time.
  uint64_t kept = 0;
  uint64_t largest = 0;
  for (int set = 0; set < std::ssize(sets); ++set) {
    const uint64_t own = SliceBytes(a, unit, sets[set], work.tokens);
    if (work.iterations > 0 && set >= grids.begin()->first) kept += own;
    largest = std::max(largest, own);
  }
  estimate.memory_bytes += std::max(kept, largest) + largest;
  const int64_t attention = SliceSamples(work.tokens) * a.heads * work.tokens * work.tokens / 2;
  if (unit.span != Unit::kExpert && a.mixing[unit.block] != Mixing::kDelta &&
      attention <= KeptAttentionWeights()) {
    estimate.memory_bytes += sizeof(float) * attention;
  }
  // At most: states in bf16 before the MLP, in both models, and before its last layer.
  estimate.scratch_bytes = 2 * work.samples * work.tokens * (5 * a.width + widest);
  return estimate;
}

TuningEstimate EstimateExperts(const MethodDescription& method, const Architecture& a,
                               int64_t block, const std::map<int, Grid>& grids, Workload work) {
  const int64_t expert = grids.begin()->first / 2;
  std::map<int, Grid> own;
  for (const auto& [set, grid] : grids) own[set % 2] = grid;
  if (expert < a.experts.count) work.tokens = 1 + work.tokens * a.experts.active / a.experts.count;
  TuningEstimate estimate = EstimateBlock(method, a, {block, Unit::kExpert, expert}, own, work);
  estimate.cost *= static_cast<double>(grids.size()) / static_cast<double>(own.size());
  return estimate;
}

TuningEstimate EstimateHead(const Architecture& a, const Workload& work) {
  constexpr int64_t kSearchPerWeight = 10'000;
  const int64_t products =
      work.samples * work.tokens * a.width + a.vocabulary * (a.width + kSearchPerWeight);
  return {static_cast<double>(products) * static_cast<double>(a.width),
          static_cast<uint64_t>(12 * a.width * a.width)};
}

}  // namespace

std::span<const MethodDescription> AllMethods() { return kMethods; }

std::vector<std::string> MethodNames() {
  std::vector<std::string> names = {"auto"};
  for (const MethodDescription& method : kMethods) names.emplace_back(method.name);
  return names;
}

const MethodDescription& FindMethod(std::string_view name) {
  const std::string chosen = Choose("method", name, MethodNames());
  return *std::ranges::find(kMethods, chosen == "auto" ? "refit" : chosen,
                            &MethodDescription::name);
}

TuningEstimate EstimateTuning(const MethodDescription& method, const Architecture& a,
                              const Unit& unit, const std::map<int, Grid>& grids,
                              const Workload& work) {
  const std::vector<LayerSet> sets = LayerSets(a, unit);
  uint64_t result = 0;
  if (method.weighs) {
    for (const auto& [set, grid] : grids) {
      result += sizeof(float) * sets[set].inputs * sets[set].layers.size();
    }
    const double share = static_cast<double>(grids.size()) / static_cast<double>(sets.size());
    return {share * static_cast<double>(work.samples) * ForwardCost(a, unit, work.tokens),
            ForwardBytes(a, unit, work.samples, work.tokens), 0, result};
  }
  for (const auto& [set, grid] : grids) {
    result += QuantizedBytes(grid, sets[set].outputs(), sets[set].inputs);
  }
  TuningEstimate estimate{2 * kCostPerWeight * static_cast<double>(result)};
  if (method.reads_hidden) {
    estimate = unit.span == Unit::kHead      ? EstimateHead(a, work)
               : unit.span == Unit::kExperts ? EstimateExperts(method, a, unit.block, grids, work)
                                             : EstimateBlock(method, a, unit, grids, work);
  }
  // A Block's result is made after its peak.
  if (!method.reads_hidden || unit.span == Unit::kHead || unit.span == Unit::kExperts) {
    estimate.memory_bytes += result;
  }
  estimate.result_bytes = result;
  return estimate;
}

}  // namespace quarry
