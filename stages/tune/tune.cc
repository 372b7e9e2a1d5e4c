#include "model/cpu/matmul.h"
#include "model/tensor_io.h"
#include "quant/method.h"
#include "quant/method_description.h"
#include "stages/job_weights.h"
#include "stages/stages.h"

namespace quarry {

void RunTune(JobContext& job) {
  const auto task = job.Settings<proto::TuneTask>();
  const JobWeights weights(task.weights(), job);
  TuningProblem problem{.architecture = weights.architecture(),
                        .block = task.block(),
                        .load = weights.loader(),
                        .product_type = FastProductType(),
                        .iterations = task.iterations(),
                        .batch_size = task.batch_size(),
                        .seed = task.seed()};
  const std::vector<LayerSet> sets = LayerSets(problem.architecture, problem.block);
  for (int set = 0; set < std::ssize(sets); ++set) {
    const auto found = task.layers().find(sets[set].layers.front().name);
    if (found == task.layers().end()) continue;
    const proto::Grid& grid = found->second;
    problem.grids[set] = {static_cast<int>(grid.bits()), grid.group_size(), grid.symmetric()};
  }
  const MethodDescription& method = FindMethod(task.method(), problem.grids.begin()->second.bits);
  TORCH_CHECK(method.version == task.method_version(), "this worker has another version of ",
              task.method(), "; use the coordinator's build");
  if (method.needs_data) {
    problem.hidden = OpenTensorFile(job.Input("hidden", kHiddenFile));
    problem.clean = OpenTensorFile(job.Input("clean", kHiddenFile));
    problem.target = OpenTensorFile(job.Input("target", kHiddenFile));
  }

  QuantizedLayers layers;
  for (const auto& [set, matrix] : Quantize(method.name, problem, job)) {
    layers.merge(ToLayers(matrix, sets[set]));
  }
  WriteQuantizedLayers(job.Output(kQuantizedFile), layers);
}

}  // namespace quarry
