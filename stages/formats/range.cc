#include "stages/formats/range.h"

#include <algorithm>
#include <format>

#include "model/sizes.h"

namespace quarry {

std::string PlanRangeCheck(const OutputSpec& output, bool wide_residual, const std::string& instead,
                           OutputJobs& jobs) {
  const ModelConfig& config = jobs.checkpoint().config;
  const Architecture& a = config.architecture;
  const TensorShapes tensors = ModelTensors(a);
  proto::CheckRangeTask task;
  *task.mutable_weights() = jobs.Weights(tensors);
  task.set_first_token(config.first_token.value_or(0));
  task.set_wide_residual(wide_residual);
  task.set_mtp(output.scope.has_mtp);
  task.set_advice(std::format("give output '{}' {}", output.keys.name(), instead));

  JobSpec spec{.label = "check the range of " + output.keys.name(),
               .source_bytes = jobs.Bytes(tensors)};
  for (const Unit& unit : MainUnits(a)) {
    spec.cost += kRangeSamples * ForwardCost(a, unit, kRangeTokens);
    spec.memory_bytes =
        std::max(spec.memory_bytes, ForwardBytes(a, unit, kRangeSamples, kRangeTokens));
  }
  return jobs.Add(kCheckRangeStage, task, spec);
}

}  // namespace quarry
