#include <ATen/ops/empty.h>

#include <cmath>
#include <random>

#include "base/error.h"
#include "model/block.h"
#include "model/ends.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "stages/job_weights.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Three quarters of fp16's largest value, as other text may reach further.
constexpr float kLimit = 49152;

// CpuOps, which remembers the largest value that it has given.
class WatchedOps final : public Ops {
 public:
  using Tensor = at::Tensor;

  WatchedOps() : Ops(at::kCPU, at::kFloat, /*on_device=*/false) {}

  Tensor Watch(Tensor x) const {
    const auto own = x.abs().max().item<float>();
    // Also for NaN.
    if (!(own <= peak_)) peak_ = std::isnan(own) ? INFINITY : own;
    return x;
  }
  float peak() const { return peak_; }

  Tensor Linear(const Tensor& x, const Tensor& weight) const override {
    return Watch(ops_.Linear(Watch(x), weight));
  }
  Tensor GroupedLinear(const Tensor& x, const std::vector<Tensor>& weights,
                       at::IntArrayRef rows) const override {
    return Watch(ops_.GroupedLinear(x, weights, rows));
  }
  Tensor Norm(const Tensor& x, const Tensor& weight, float epsilon) const override {
    return watches_residual ? Watch(ops_.Norm(Watch(x), weight, epsilon))
                            : ops_.Norm(x, weight, epsilon);
  }
  Tensor Rotate(const Tensor& qkv, const Heads& heads, const Rotation& rotation) const override {
    return Watch(ops_.Rotate(Watch(qkv), heads, rotation));
  }
  Tensor Attend(const Tensor& qkv, const Heads& heads) const override {
    return ops_.Attend(qkv, heads);
  }
  Tensor Glu(const Tensor& x, Activation activation) const override {
    return Watch(ops_.Glu(Watch(x), activation));
  }
  Tensor Convolve(const Tensor& x, const Tensor& taps, int64_t tokens) const override {
    return Watch(ops_.Convolve(x, taps, tokens));
  }
  Tensor DeltaRule(const Tensor& x, const Delta& delta) const override {
    return Watch(ops_.DeltaRule(x, delta));
  }

  bool watches_residual = true;

 private:
  const Ops& ops_ = CpuOps();
  mutable float peak_ = 0;
};

// The largest activations belong to a text's first token and to common ones. Vocabularies list
// those first, so ids are drawn as often as words of their rank occur.
at::Tensor DrawTokens(int64_t first_token, int64_t vocabulary) {
  at::Tensor tokens = at::empty({kRangeSamples, kRangeTokens}, at::kLong);
  std::mt19937 random(vocabulary);
  for (int64_t& token : std::span(tokens.data_ptr<int64_t>(), tokens.numel())) {
    token = static_cast<int64_t>(std::pow(vocabulary, std::ldexp(random(), -32))) - 1;
  }
  tokens.slice(0, 0, kRangeSamples / 2).select(1, 0).fill_(first_token);
  return tokens;
}

}  // namespace

void RunCheckRange(JobContext& job) {
  const auto task = job.Settings<proto::CheckRangeTask>();
  const JobWeights weights(task.weights(), job);
  const Architecture& a = weights.architecture();
  WatchedOps ops;
  ops.watches_residual = !task.wide_residual();

  const at::Tensor tokens = DrawTokens(task.first_token(), a.vocabulary);
  const StoredTensor& embedding = weights.Stored(a.embedding());
  at::Tensor x = Embed(a, embedding, tokens);
  for (const Unit& unit : AllUnits(a)) {
    if (unit.span == Unit::kHead || (unit.block == a.blocks && !task.mtp())) break;
    job.ReportProgress(static_cast<double>(unit.block) / std::ssize(a.mixing), std::nullopt);
    if (unit.block == a.blocks && unit.span != Unit::kExperts)
      x = MtpInput(a, embedding, weights.loader())(tokens, x);
    x = unit.span == Unit::kExperts
            ? Mixture(a, unit.block, weights.loader(), ops, at::kFloat).Forward(x)
            : Block(a, unit, weights.loader(), ops, at::kFloat).Forward(x);
    if (ops.watches_residual) ops.Watch(x);
    if (unit == MainUnits(a).back()) ops.Watch(RmsNorm(a, weights.loader(), a.final_norm())(x));
    if (ops.peak() > kLimit) {
      throw InputError(
          "the activations of {} reach {:.0f}, and fp16 ends at 65504, so they could give NaN; {}",
          UnitName(a, unit), ops.peak(), task.advice());
    }
  }
  job.Log(std::format("the activations reach {:.0f}", ops.peak()));
}

}  // namespace quarry
