#include "quant/method.h"

#include "quant/rounding.h"
#include "quant/sign_round.h"
#include "quant/solve/sweep.h"

namespace quarry {
namespace {

QuantizedSets RoundToNearest(const TuningProblem& problem) {
  const std::vector<LayerSet> sets = LayerSets(problem.architecture, problem.block);
  QuantizedSets result;
  for (const auto& [set, grid] : problem.grids) {
    result[set] = Rounding(LoadMatrix(sets[set], problem.load), grid).Encode();
  }
  return result;
}

}  // namespace

QuantizedSets Quantize(std::string_view method, const TuningProblem& problem, Monitor& monitor) {
  if (method == "autoround") return SignRound(problem, monitor);
  if (method == "gptq") return Gptq(problem, monitor);
  if (method == "refit") return Refit(problem, monitor);
  TORCH_CHECK(method == "rtn", "this build has no method ", method);
  return RoundToNearest(problem);
}

}  // namespace quarry
