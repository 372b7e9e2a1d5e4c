#include "quant/method_description.h"

#include <algorithm>
#include <array>

#include "base/text.h"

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
                      .defaults = SignRoundSettings,
                      .bytes_per_weight = 21},
    MethodDescription{
        .name = "gptq", .version = 2, .reads_hidden = true, .passes = 1.9, .bytes_per_weight = 24},
    MethodDescription{.name = "refit",
                      .version = 2,
                      .reads_hidden = true,
                      .reads_clean = true,
                      .reads_target = true,
                      .defaults = RefitSettings,
                      .passes = 3,
                      .bytes_per_weight = 30},
    MethodDescription{.name = "rtn", .bytes_per_weight = 10},
};

}  // namespace

const MethodDescription& FindMethod(std::string_view name) {
  std::vector<std::string> names = {"auto"};
  for (const MethodDescription& method : kMethods) names.emplace_back(method.name);
  const std::string chosen = Choose("method", name, names);
  return *std::ranges::find(kMethods, chosen == "auto" ? "refit" : chosen,
                            &MethodDescription::name);
}

TuningEstimate EstimateTuning(const MethodDescription& method, const Architecture& architecture,
                              int64_t samples, int64_t tokens, int64_t iterations,
                              int64_t batch_size) {
  constexpr double kPassesPerStep = 1.7;
  constexpr double kCostPerWeight = 500;
  const auto weights = static_cast<double>(BlockWeights(architecture));
  TuningEstimate estimate{kCostPerWeight * weights * static_cast<double>(1 + iterations),
                          static_cast<uint64_t>(method.bytes_per_weight * weights)};
  if (method.reads_hidden) {
    const double passes = method.passes * static_cast<double>(samples) +
                          kPassesPerStep * static_cast<double>(iterations * batch_size);
    estimate.cost += passes * ForwardCost(architecture, tokens);
    estimate.memory_bytes += 2 * SliceBytes(architecture, tokens);
    // Attention keeps its weights for the backward pass, up to a limit.
    const int64_t attention = SliceSamples(tokens) * architecture.heads * tokens * tokens / 2;
    estimate.memory_bytes += sizeof(float) * std::min(attention, kKeptAttentionWeights);
    // At most: states in bf16 before the MLP, in both models, and before its last layer.
    estimate.scratch_bytes =
        2 * samples * tokens * (5 * architecture.width + architecture.mlp_width);
  }
  return estimate;
}

}  // namespace quarry
