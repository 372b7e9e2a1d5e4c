#include "model/cpu/matmul.h"
#include "quant/method.h"
#include "quant/method_description.h"
#include "quant/stored_states.h"
#include "stages/hidden.h"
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
  const MethodDescription& method = FindMethod(task.method());
  TORCH_CHECK(method.version == task.method_version(), "this worker has another version of ",
              task.method(), "; use the coordinator's build");
  if (method.reads_hidden) problem.hidden = OpenParts(job, "hidden");
  if (method.reads_clean) problem.clean = OpenParts(job, "clean");
  if (method.reads_target) problem.target = OpenParts(job, "target");
  HiddenWriter next(problem.block, kStoredType);
  for (size_t part = 0; const fs::path& path : job.ByProducts(kHiddenFile)) {
    next.AddPart(path, problem.hidden.parts().at(part++).type.shape);
    problem.pass_on = std::bind_front(&HiddenWriter::Write, &next);
  }

  QuantizedLayers layers;
  for (const auto& [set, matrix] : Quantize(method.name, problem, job)) {
    layers.merge(ToLayers(matrix, sets[set]));
  }
  WriteQuantizedLayers(job.Output(kQuantizedFile), layers);
}

}  // namespace quarry
