#include "model/mixture.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "model/cpu/matmul.h"
#include "model/device.h"
#include "model/sizes.h"

namespace quarry {

Mixture::Mixture(Architecture architecture, int64_t block, TensorLoader load, const Ops& ops,
                 at::ScalarType product_type, bool keep)
    : architecture_(std::move(architecture)),
      block_(block),
      load_(LoadOnto(ops.device(), std::move(load))),
      ops_(&ops),
      product_type_(WeightType(product_type)),
      keep_(keep ||
            (ops.on_device() && IsWorthHolding(UnitWeights(architecture_, {block, Unit::kExperts}) *
                                                   c10::elementSize(product_type_),
                                               ops.device()))),
      norm_(LoadNorm(architecture_, load_,
                     LayerSets(architecture_, {block, Unit::kExpert}).front().norm_before)),
      gates_(LoadMatrix(GateLayers(architecture_, {block, Unit::kExperts}), load_, ops.options())) {
}

at::Tensor Mixture::Normalize(const at::Tensor& x) const {
  return ops_->Norm(ops_->Activations(x), norm_, architecture_.norm_epsilon);
}

Routing Mixture::Route(const at::Tensor& x) const { return RouteNormed(Normalize(x)); }

Routing Mixture::RouteNormed(const at::Tensor& normed) const {
  const ExpertShape& shape = architecture_.experts;
  const at::Tensor logits = ops_->exact().Linear(normed.to(at::kFloat), gates_);
  const auto [weights, chosen] = logits.narrow(1, 0, shape.count).softmax(1).topk(shape.active);
  if (shape.renormalize) weights.div_(weights.sum(1, /*keepdim=*/true));
  const at::Tensor order = chosen.flatten().argsort(/*stable=*/true, /*dim=*/0);
  const at::Tensor counts = chosen.flatten().bincount({}, shape.count).cpu();
  const at::IntArrayRef sizes(counts.const_data_ptr<int64_t>(), shape.count);
  Routing routing{order.div(shape.active, "floor").split(sizes),
                  weights.flatten().index_select(0, order).split(sizes)};
  if (shape.shared_width > 0) {
    routing.rows.push_back(at::arange(normed.size(0), order.options()));
    routing.weights.push_back(logits.select(1, shape.count).sigmoid());
  }
  return routing;
}

at::Tensor Mixture::Forward(const at::Tensor& x) {
  const at::Tensor normed = Normalize(x);
  const Routing routing = RouteNormed(normed);
  const at::Tensor sum = normed.new_empty(normed.sizes(), at::kFloat).copy_(x.flatten(0, 1));
  const int64_t most = kGroupWeights / UnitWeights(architecture_, {block_, Unit::kExpert});
  std::vector<int64_t> group;
  int64_t rows = 0;
  for (int64_t expert = 0; expert < std::ssize(routing.rows); ++expert) {
    const int64_t own = routing.rows[expert].numel();
    if (own == 0) continue;
    if (!group.empty() && (std::ssize(group) >= most || rows + own > kGroupRows ||
                           expert == architecture_.experts.count)) {
      Apply(std::exchange(group, {}), routing, normed, sum);
      rows = 0;
    }
    group.push_back(expert);
    rows += own;
  }
  Apply(group, routing, normed, sum);
  return sum.view_as(x);
}

void Mixture::Apply(const std::vector<int64_t>& group, const Routing& routing,
                    const at::Tensor& normed, const at::Tensor& sum) {
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> weights;
  std::vector<int64_t> counts;
  for (const int64_t expert : group) {
    rows.push_back(routing.rows[expert]);
    weights.push_back(routing.weights[expert]);
    counts.push_back(rows.back().numel());
  }
  const auto multiply = [&](const at::Tensor& x, int set) {
    std::vector<at::Tensor> matrices;
    matrices.reserve(group.size());
    for (const int64_t expert : group) matrices.push_back(Weight(expert, set));
    return ops_->GroupedLinear(x, matrices, counts);
  };
  const at::Tensor taken = at::cat(rows);
  const at::Tensor inner =
      ops_->Glu(multiply(normed.index_select(0, taken), 0), architecture_.activation);
  sum.index_add_(0, taken, multiply(inner.mul_(at::cat(weights).unsqueeze(1)), 1).to(at::kFloat));
}

at::Tensor Mixture::Weight(int64_t expert, int set) {
  if (const auto found = kept_.find({expert, set}); found != kept_.end()) return found->second;
  at::Tensor weight = LoadMatrix(LayerSets(architecture_, {block_, Unit::kExpert, expert})[set],
                                 load_, ops_->options(product_type_));
  if (keep_) kept_[{expert, set}] = weight;
  return weight;
}

}  // namespace quarry
