#include "quant/method_description.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace quarry {
namespace {

constexpr std::array kMethods = {
    MethodDescription{
        .name = "autoround", .iterations = 200, .batch_size = 8, .bytes_per_weight = 19},
    MethodDescription{.name = "gptq", .passes = 1.5, .bytes_per_weight = 24},
    MethodDescription{.name = "refit", .passes = 2.5, .bytes_per_weight = 30},
    MethodDescription{.name = "rtn", .needs_data = false, .bytes_per_weight = 10},
};

}  // namespace

const MethodDescription& FindMethod(std::string_view name, int bits) {
  std::vector<std::string> names = {"auto"};
  for (const MethodDescription& method : kMethods) names.emplace_back(method.name);
  std::string chosen = Choose("method", name, names);
  if (chosen == "auto") chosen = bits >= 3 ? "refit" : "autoround";
  return *std::ranges::find(kMethods, chosen, &MethodDescription::name);
}

TuningEstimate EstimateTuning(const MethodDescription& method, const Architecture& architecture,
                              int64_t samples, int64_t tokens, int64_t iterations,
                              int64_t batch_size) {
  constexpr double kPassesPerStep = 2.2;
  constexpr double kCostPerWeight = 500;
  const auto weights = static_cast<double>(BlockWeights(architecture));
  TuningEstimate estimate{kCostPerWeight * weights * static_cast<double>(1 + iterations),
                          static_cast<uint64_t>(method.bytes_per_weight * weights)};
  if (method.needs_data) {
    const double passes = method.passes * static_cast<double>(samples) +
                          kPassesPerStep * static_cast<double>(iterations * batch_size);
    estimate.cost += passes * ForwardCost(architecture, tokens);
    estimate.memory_bytes += 2 * SliceBytes(architecture, tokens);
    // At most: states in bf16 before the MLP, in both models, and before its last layer.
    estimate.scratch_bytes =
        2 * samples * tokens * (5 * architecture.width + architecture.mlp_width);
  }
  return estimate;
}

}  // namespace quarry
