#include "quant/sensitivity/head.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "model/cpu/parallel.h"
#include "model/ends.h"
#include "model/sizes.h"
#include "quant/sensitivity/gauge.h"
#include "quant/solve/hessian.h"

namespace quarry {
namespace {

// A drawn label's gradient by the logits has the covariance diag(p) - p pᵀ. So has u - p Σu, where
// u is √p with random signs, and that is far steadier for a token that the model is sure of.
class HeadStep {
 public:
  HeadStep(const BackwardStep& step, Monitor& monitor)
      : step_(step),
        monitor_(monitor),
        a_(step.problem.architecture),
        ops_(step.problem.ops().exact()),
        samples_(step.problem.hidden.shape()[0]),
        tokens_(step.problem.hidden.shape()[1]),
        slice_(SliceSamples(tokens_)),
        ranges_(CeilDiv(a_.vocabulary, kVocabularyRange)),
        norm_(LoadNorm(a_, step.problem.load, a_.final_norm()).to(ops_.device())),
        log_sums_(at::full({samples_, tokens_, 1}, -1e30, ops_.options())),
        root_sums_(at::zeros({samples_, tokens_, 1}, ops_.options())) {
    const at::Generator random = at::detail::createCPUGenerator(step.problem.seed);
    const auto draw = [&](at::IntArrayRef shape) {
      return at::randint(2, shape, random, at::kFloat).mul_(2).sub_(1).to(ops_.device());
    };
    signs_ = draw({tokens_, kVocabularyRange});
    flips_ = draw({samples_, tokens_, ranges_});
  }

  std::vector<double> Run() {
    for (int64_t range = 0; range < ranges_; ++range) AddToSums(range);
    const std::vector<Grid> grids = FitGrids(step_.problem, 0, step_.grids);
    std::optional<Factor> factor;
    if (step_.feedback && !grids.empty()) factor = DampedFactor(Hessian(), samples_ * tokens_);
    const at::Tensor back =
        at::zeros({step_.pass_back ? samples_ : 0, tokens_, a_.width}, ops_.options());
    std::vector<double> sums(grids.size());
    for (int64_t range = 0; range < ranges_; ++range) {
      monitor_.ReportProgress(static_cast<double>(ranges_ + 2 * range) / (3 * ranges_), {});
      const at::Tensor rows = Rows(range);
      Gauge gauge(rows, grids, factor, *step_.problem.backend);
      for (int64_t first = 0; first < samples_; first += slice_) {
        const at::Tensor normed = Normalize(Hidden(first));
        const at::Tensor gradient = Gradient(first, range, Logits(a_, normed, rows, ops_));
        if (!grids.empty()) gauge.Add(normed, gradient);
        if (step_.pass_back) Slice(back, first).flatten(0, 1).add_(ops_.Linear(gradient, rows.t()));
      }
      std::ranges::transform(sums, gauge.Sums(), sums.begin(), std::plus());
    }
    for (int64_t first = 0; step_.pass_back && first < samples_; first += slice_) {
      const at::Tensor x = Hidden(first).requires_grad_();
      Normalize(x).backward(Slice(back, first).flatten(0, 1));
      step_.pass_back(first, x.grad());
    }
    return sums;
  }

 private:
  at::Tensor Slice(const at::Tensor& all, int64_t first) const {
    return all.slice(0, first, first + slice_);
  }
  at::Tensor Hidden(int64_t first) const {
    return ops_.Activations(step_.problem.hidden.Load(first, std::min(slice_, samples_ - first)));
  }
  at::Tensor Normalize(const at::Tensor& x) const { return ops_.Norm(x, norm_, a_.norm_epsilon); }

  at::Tensor Rows(int64_t range) const {
    return step_.problem.load_rows(a_.head(), range * kVocabularyRange, kVocabularyRange)
        .to(ops_.device())
        .to(at::kFloat);
  }

  // √p, from [samples, tokens, one range] of logits.
  at::Tensor Roots(int64_t first, const at::Tensor& logits) const {
    return logits.sub(Slice(log_sums_, first)).div_(2).exp_();
  }
  // Two patterns' product gives each sign, as drawing them all would take longer than the logits.
  at::Tensor Signed(int64_t first, int64_t range, const at::Tensor& roots) const {
    return roots.mul(signs_.narrow(1, 0, roots.size(2)))
        .mul_(Slice(flips_, first).narrow(2, range, 1));
  }

  void AddToSums(int64_t range) {
    monitor_.ReportProgress(static_cast<double>(range) / (3 * ranges_), std::nullopt);
    const at::Tensor rows = Rows(range);
    for (int64_t first = 0; first < samples_; first += slice_) {
      const at::Tensor logits =
          Logits(a_, Normalize(Hidden(first)), rows, ops_).unflatten(0, {-1, tokens_});
      const at::Tensor before = Slice(log_sums_, first).clone();
      Slice(log_sums_, first).copy_(before.logaddexp(logits.logsumexp(2, /*keepdim=*/true)));
      Slice(root_sums_, first)
          .mul_(Roots(first, before))
          .add_(Signed(first, range, Roots(first, logits)).sum(2, /*keepdim=*/true));
    }
  }

  // By the product that gave these logits.
  at::Tensor Gradient(int64_t first, int64_t range, const at::Tensor& logits) const {
    const at::Tensor roots = Roots(first, logits.unflatten(0, {-1, tokens_}));
    at::Tensor gradient = Signed(first, range, roots);
    gradient = gradient.addcmul_(roots.square_(), Slice(root_sums_, first), -1).flatten(0, 1);
    if (a_.logit_cap > 0) gradient.mul_(logits.div_(a_.logit_cap).square_().neg_().add_(1));
    return gradient;
  }

  at::Tensor Hessian() const {
    at::Tensor hessian = at::zeros({a_.width, a_.width}, ops_.options());
    for (int64_t first = 0; first < samples_; first += slice_) {
      step_.problem.backend->AddToHessian(
          Normalize(Hidden(first)).to(step_.problem.ops().activation_type()), hessian);
    }
    return hessian;
  }

  const BackwardStep& step_;
  Monitor& monitor_;
  const Architecture& a_;
  const Ops& ops_;
  int64_t samples_;
  int64_t tokens_;
  int64_t slice_;
  int64_t ranges_;
  at::Tensor norm_;
  // For each position, over the ranges so far: log Σ exp(logit), and Σu.
  at::Tensor log_sums_;
  at::Tensor root_sums_;
  // [tokens, one range], and [samples, tokens, ranges].
  at::Tensor signs_;
  at::Tensor flips_;
};

}  // namespace

std::vector<double> StepBackThroughHead(const BackwardStep& step, Monitor& monitor) {
  return HeadStep(step, monitor).Run();
}

}  // namespace quarry
