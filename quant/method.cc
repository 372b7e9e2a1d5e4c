#include "quant/method.h"

#include "quant/by_rows.h"
#include "quant/descent.h"
#include "quant/experts.h"
#include "quant/method_description.h"
#include "quant/phase.h"
#include "quant/solve/sweep.h"

namespace quarry {
namespace {

QuantizedSets RefitAndRefine(const TuningProblem& problem, Monitor& monitor) {
  const auto cost = [&](int64_t iterations) {
    const Workload work{problem.hidden.shape()[0], problem.hidden.shape()[1], iterations,
                        problem.batch_size};
    return EstimateTuning(FindMethod("refit"), problem.architecture, problem.unit, problem.grids,
                          work)
        .cost;
  };
  const double share = cost(0) / cost(problem.iterations);
  const std::optional<fs::path> saved = monitor.saved_state();
  const TensorIndex state = saved ? ReadSafetensorsIndex(*saved) : TensorIndex();
  const bool refining = state.contains(kStepTensor);
  Phase first(monitor, 0, share, {.resumes = true, .saves = true, .speaks = true});
  Phase second(monitor, share, 1, {.resumes = refining, .saves = true, .speaks = true});
  return Refine(
      problem,
      refining ? LoadSets(state, problem.grids, problem.ops().device()) : Refit(problem, first),
      second);
}

}  // namespace

QuantizedSets TuneBlock(std::string_view method, const TuningProblem& problem, Monitor& monitor) {
  if (method == "autoround") return SignRound(problem, monitor);
  if (method == "gptq") return Gptq(problem, monitor);
  TORCH_CHECK(method == "refit", "this build has no method ", method);
  return problem.iterations > 0 ? RefitAndRefine(problem, monitor) : Refit(problem, monitor);
}

QuantizedLayers Quantize(std::string_view method, TuningProblem problem, Monitor& monitor) {
  ChooseDivisors(problem);
  if (method == "rtn") return RoundToNearest(problem, monitor);
  if (method == "kquant") return RoundOnBestGrids(problem, monitor);
  if (problem.unit.span == Unit::kHead) return SolveHead(problem, monitor);
  if (problem.unit.span == Unit::kExperts) return TuneExperts(method, problem, monitor);
  return ToLayers(TuneBlock(method, problem, monitor),
                  LayerSets(problem.architecture, problem.unit));
}

}  // namespace quarry
