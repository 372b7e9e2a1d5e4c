#include "quant/sensitivity/step.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "model/autograd.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/sensitivity/gauge.h"
#include "quant/sensitivity/head.h"
#include "quant/solve/hessian.h"

namespace quarry {
namespace {

void Add(const std::vector<double>& more, std::vector<double>& sums) {
  sums.resize(more.size());
  std::ranges::transform(sums, more, sums.begin(), std::plus());
}

// A token that is on the verge of becoming an attention sink has a vast gradient, which holds only
// for the smallest changes. Left as it is, one such token would outweigh all others.
at::Tensor Clipped(const at::Tensor& gradient) {
  constexpr double kMostTimesTheMedian = 10;
  const at::Tensor rows = gradient.to(at::kFloat);
  const at::Tensor lengths = rows.norm(2, 1, /*keepdim=*/true).add_(1e-30);
  return rows.mul(lengths.median().mul(kMostTimesTheMedian).div(lengths).clamp_max_(1));
}

// A Block whose backward passes feed a Gauge for each set. It is shown all of its inputs, and then
// differentiated on them. Each tensor is [samples, tokens, width].
class GaugedBlock {
 public:
  GaugedBlock(const BackwardStep& step, const Unit& unit)
      : step_(step), problem_(WithUnit(step.problem, unit)), block_(problem_.MakeBlock()) {}
  GaugedBlock(const GaugedBlock&) = delete;
  GaugedBlock& operator=(const GaugedBlock&) = delete;

  void Show(const at::Tensor& x) {
    if (!step_.feedback || step_.grids.empty()) return;
    Block::State state = block_.Begin(x);
    for (int set = 0; set < block_.set_count(); ++set) {
      if (set > 0) state = block_.Advance(std::move(state), set - 1, set);
      const int64_t inputs = state.input.size(1);
      if (shown_ == 0) hessians_[set] = at::zeros({inputs, inputs}, block_.ops().options());
      problem_.backend->AddToHessian(state.input, hessians_[set]);
    }
    shown_ += x.size(0) * x.size(1);
  }

  // Between the two.
  void Round() {
    for (int set = 0; set < block_.set_count(); ++set) {
      const std::vector<Grid> grids = FitGrids(problem_, set, step_.grids);
      if (grids.empty()) continue;
      std::optional<Factor> factor;
      if (shown_ > 0) factor = DampedFactor(std::exchange(hessians_[set], {}), shown_);
      const at::Tensor weight =
          LoadMatrix(block_.sets()[set], problem_.load, block_.ops().options(at::kBFloat16));
      gauges_.try_emplace(set, weight, grids, factor, *problem_.backend);
    }
    if (!gauges_.empty()) block_.MultiplyWith(std::bind_front(&GaugedBlock::Multiply, this));
  }

  // `gradient` is by the block's output. Returns that, and the gradient by `x`, as rows. An
  // expert's output is without the residual stream, which would drown it.
  std::pair<at::Tensor, at::Tensor> Differentiate(const at::Tensor& x, const at::Tensor& gradient) {
    const at::Tensor leaf = block_.ops().Activations(x).detach().requires_grad_();
    Block::State state = block_.Begin(leaf.view(x.sizes()));
    if (problem_.unit.span == Unit::kExpert) state.residual = at::zeros_like(leaf);
    for (set_ = 0; set_ < block_.set_count(); ++set_) {
      state = block_.Advance(std::move(state), set_, set_ + 1);
    }
    state.residual.backward(block_.ops().Activations(gradient));
    return {state.residual.detach(), leaf.grad()};
  }

  // The block's first set has this index there.
  void AddSums(int first_set, Sensitivities& sums) const {
    for (const auto& [set, gauge] : gauges_) Add(gauge.Sums(), sums[first_set + set]);
  }

 private:
  static TuningProblem WithUnit(TuningProblem problem, const Unit& unit) {
    problem.unit = unit;
    return problem;
  }

  at::Tensor Multiply(const at::Tensor& input, const at::Tensor& matrix) {
    at::Tensor y = block_.ops().Linear(input, matrix);
    const auto found = gauges_.find(set_);
    if (found == gauges_.end()) return y;
    return Differentiable(y, y.detach(),
                          [gauge = &found->second, x = input.detach()](const at::Tensor& gradient) {
                            gauge->Add(x, Clipped(gradient));
                            return gradient;
                          });
  }

  const BackwardStep& step_;
  TuningProblem problem_;
  Block block_;
  // By set.
  std::map<int, at::Tensor> hessians_;
  std::map<int, Gauge> gauges_;
  int64_t shown_ = 0;
  // The one that is being computed.
  int set_ = 0;
};

// Slices are as short on a device as on the CPU, as each gives a Gauge only one reading.
Sensitivities ThroughBlock(const BackwardStep& step, Monitor& monitor) {
  const TensorParts& hidden = step.problem.hidden;
  const int64_t samples = hidden.shape()[0];
  const int64_t slice = SliceSamples(hidden.shape()[1]);
  const auto load = [&](const TensorParts& all, int64_t first) {
    return all.Load(first, std::min(slice, samples - first));
  };
  GaugedBlock block(step, step.problem.unit);
  for (int64_t first = 0; first < samples; first += slice) {
    monitor.ReportProgress(0.3 * static_cast<double>(first) / samples, std::nullopt);
    block.Show(load(hidden, first));
  }
  block.Round();
  for (int64_t first = 0; first < samples; first += slice) {
    monitor.ReportProgress(0.4 + 0.6 * static_cast<double>(first) / samples, std::nullopt);
    const at::Tensor back =
        block.Differentiate(load(hidden, first), load(step.gradient, first)).second;
    if (step.pass_back) step.pass_back(first, back);
  }
  Sensitivities sums;
  block.AddSums(0, sums);
  return sums;
}

// One expert at a time, on the tokens that it is sent, and then the router.
Sensitivities ThroughExperts(const BackwardStep& step, Monitor& monitor) {
  const TuningProblem& problem = step.problem;
  const at::Device device = problem.ops().device();
  const int64_t samples = problem.hidden.shape()[0];
  const int64_t slice = ForwardSamples(problem.unit, problem.hidden.shape()[1]);
  const Mixture mixture(problem.architecture, problem.unit.block, problem.load, problem.ops(),
                        problem.product_type);
  Sensitivities sums;
  for (int64_t first = 0; first < samples; first += slice) {
    const int64_t count = std::min(slice, samples - first);
    const at::Tensor x = problem.hidden.Load(first, count).to(device).to(at::kFloat);
    const at::Tensor gradient =
        step.gradient.Load(first, count).to(device).to(at::kFloat).flatten(0, 1);
    const at::Tensor leaf = x.detach().requires_grad_();
    const Routing routing = mixture.Route(leaf);
    const at::Tensor back = gradient.clone();
    std::vector<at::Tensor> by_weights;
    by_weights.reserve(routing.rows.size());
    for (int expert = 0; expert < std::ssize(routing.rows); ++expert) {
      const double done = static_cast<double>(count * expert) / std::ssize(routing.rows);
      monitor.ReportProgress((static_cast<double>(first) + done) / samples, std::nullopt);
      const at::Tensor& rows = routing.rows[expert];
      const at::Tensor slopes = gradient.index_select(0, rows);
      if (rows.numel() == 0) continue;
      const at::Tensor input = x.flatten(0, 1).index_select(0, rows).unsqueeze(0);
      GaugedBlock block(step, {problem.unit.block, Unit::kExpert, expert});
      block.Show(input);
      block.Round();
      const auto [output, own] = block.Differentiate(
          input, slopes.mul(routing.weights[expert].detach().unsqueeze(1)).unsqueeze(0));
      back.index_add_(0, rows, own.to(at::kFloat));
      by_weights.push_back(slopes.mul(output).sum(1));
      block.AddSums(2 * expert, sums);
    }
    at::cat(routing.weights).backward(at::cat(by_weights));
    if (step.pass_back) step.pass_back(first, back.add_(leaf.grad().flatten(0, 1)));
  }
  return sums;
}

}  // namespace

Sensitivities StepBack(const BackwardStep& step, Monitor& monitor) {
  const Unit::Span span = step.problem.unit.span;
  Sensitivities all = span == Unit::kHead ? Sensitivities{{0, StepBackThroughHead(step, monitor)}}
                      : span == Unit::kExperts ? ThroughExperts(step, monitor)
                                               : ThroughBlock(step, monitor);
  std::erase_if(all, [](const auto& set) { return set.second.empty(); });
  const std::vector<int64_t>& shape = step.problem.hidden.shape();
  for (auto& [set, sums] : all) {
    for (double& sum : sums) sum /= static_cast<double>(shape[0] * shape[1]);
  }
  return all;
}

}  // namespace quarry
