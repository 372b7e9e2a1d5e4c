#include "proto/sensitivity.pb.h"
#include "quant/samples.h"
#include "quant/sensitivity/step.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/messages.h"
#include "stages/sensitivity/metrics.h"
#include "stages/stages.h"
#include "stages/tune/problem.h"

namespace quarry {

void RunSensitivity(JobContext& job) {
  const auto task = job.Settings<proto::SensitivityTask>();
  const JobWeights weights(task.weights(), job);
  const Unit unit = FromMessage(task.unit());
  BackwardStep step{.problem = BlankProblem(weights, unit), .feedback = task.feedback()};
  step.problem.hidden = OpenParts(job, "hidden");
  step.problem.seed = task.seed();
  if (unit.span != Unit::kHead) step.gradient = OpenParts(job, "gradient");
  for (const proto::Grid& grid : task.grids()) step.grids.push_back(FromMessage(grid));

  HiddenWriter gradient(UnitName(weights.architecture(), unit), kStoredType);
  if (step.grids.empty()) {
    gradient.AddPart(job.Output(kHiddenFile), step.problem.hidden.shape());
    step.pass_back = std::bind_front(&HiddenWriter::Write, &gradient);
  }
  const std::vector<LayerSet> sets = LayerSets(weights.architecture(), unit);
  std::map<std::string, double> metrics;
  for (const auto& [set, kl] : StepBack(step, job)) {
    for (size_t grid = 0; grid < kl.size(); ++grid)
      metrics[SensitivityMetric(sets[set], grid)] += kl[grid];
  }
  for (const auto& [name, value] : metrics) job.SetMetric(name, value);
}

}  // namespace quarry
