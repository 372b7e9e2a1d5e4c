#include "quant/importance.h"

#include <ATen/ops/zeros.h>

#include "model/sizes.h"
#include "quant/experts.h"
#include "quant/samples.h"

namespace quarry {
namespace {

// Sums over what passes through one Block.
class Squares {
 public:
  Squares(const TuningProblem& problem, const Unit& unit)
      : block_(problem.architecture, unit, problem.load, problem.ops(), problem.product_type) {
    for (const LayerSet& set : block_.sets())
      sums_.push_back(at::zeros({set.inputs}, problem.ops().options()));
  }

  void Add(const at::Tensor& x) {
    Block::State state = block_.Begin(x);
    tokens_ += state.input.size(0);
    for (int set = 0; set < block_.set_count(); ++set) {
      if (set > 0) state = block_.Advance(std::move(state), set - 1, set);
      sums_[set].add_(state.input.to(at::kFloat).square().sum(0));
    }
  }

  // The block's sets have the grids from `first_set` on.
  void Report(const std::map<int, Grid>& grids, int64_t first_set,
              std::map<std::string, at::Tensor>& means) const {
    for (int set = 0; set < block_.set_count(); ++set) {
      if (!grids.contains(static_cast<int>(first_set) + set)) continue;
      TORCH_CHECK(sums_[set].isfinite().all().item<bool>(), "a layer's inputs are not finite");
      for (const Layer& layer : block_.sets()[set].layers)
        means[layer.name] = sums_[set].div(tokens_).cpu();
    }
  }

 private:
  Block block_;
  std::vector<at::Tensor> sums_;
  int64_t tokens_ = 0;
};

}  // namespace

std::map<std::string, at::Tensor> MeasureImportance(const TuningProblem& problem,
                                                    Monitor& monitor) {
  std::map<std::string, at::Tensor> means;
  if (problem.unit.span != Unit::kExperts) {
    Squares squares(problem, problem.unit);
    const int64_t samples = problem.hidden.shape()[0];
    ForEachSlice(problem.ops(), AllSamples(samples), problem.hidden.shape()[1], [&](auto slice) {
      monitor.ReportProgress(static_cast<double>(slice.front()) / samples, std::nullopt);
      squares.Add(Streamed(problem.hidden, problem.ops()).Gather(slice));
    });
    squares.Report(problem.grids, 0, means);
    return means;
  }
  const TensorParts all = Held(problem.hidden, problem.ops()).Flatten();
  const ExpertTokens taken = RouteTokens(problem);
  double done = 0;
  for (const auto& [expert, tokens] : taken) {
    monitor.ReportProgress(done++ / static_cast<double>(taken.size()), std::nullopt);
    if (tokens.empty()) continue;
    Squares squares(problem, {problem.unit.block, Unit::kExpert, expert});
    ForEachSlice(problem.ops(), tokens, 1,
                 [&](auto rows) { squares.Add(all.Gather(rows).unsqueeze(0)); });
    squares.Report(problem.grids, 2 * expert, means);
  }
  return means;
}

}  // namespace quarry
