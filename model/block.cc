#include "model/block.h"

#include "model/autograd.h"
#include "model/cpu/matmul.h"
#include "model/cpu/short_operand.h"
#include "model/token_tree.h"

namespace quarry {

Block::Block(const Architecture& architecture, const Unit& unit, const TensorLoader& load,
             const Ops& ops, at::ScalarType product_type)
    : ops_(&ops),
      product_type_(product_type),
      epsilon_(architecture.norm_epsilon),
      activation_(architecture.activation),
      sets_(LayerSets(architecture, unit)),
      loaded_(sets_.size()) {
  const auto norm = [&](const std::string& name) {
    return name.empty() ? at::Tensor() : LoadNorm(architecture, load, name).to(ops.device());
  };
  for (int i = 0; i < set_count(); ++i) {
    const LayerSet& set = sets_[i];
    SetWeight(i, LoadMatrix(set, load, ops.options(WeightType(product_type))));
    if (set.bias) loaded_[i].bias = LoadBias(set, load).to(ops.device());
    loaded_[i].norm_before = norm(set.norm_before);
    loaded_[i].norm_after = norm(set.norm_after);
    if (set.role == LayerSet::kIntoMixer) mixer_ = MakeMixer(architecture, unit.block, load, ops);
  }
}

void Block::SetWeight(int set, const at::Tensor& weight) {
  const at::Tensor own = weight.to(ops_->options(WeightType(product_type_))).contiguous();
  if (product_type_ != at::kShort) {
    SetProduct(set, [ops = ops_, own](const at::Tensor& input) { return ops->Linear(input, own); });
  } else {
    SetProduct(set, [own](const at::Tensor& input) {
      return Differentiable(input, MultiplyInShorts(input.detach().contiguous(), own),
                            [own](const at::Tensor& gradient) { return Multiply(gradient, own); });
    });
  }
  loaded_[set].matrix = own;
}

void Block::SetProduct(int set, Product product) {
  loaded_.at(set).product = std::move(product);
  loaded_[set].matrix.reset();
}

void Block::PrepareSampling() {
  for (int set = 0; set < set_count(); ++set) {
    if (loaded_[set].matrix.defined())
      SetProduct(set, SamplingProduct(loaded_[set].matrix, *ops_, product_type_));
  }
}

void Block::MultiplyWith(
    const std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>& multiply) {
  for (Loaded& own : loaded_) {
    if (!own.matrix.defined()) continue;
    own.product = [multiply, matrix = own.matrix](const at::Tensor& input) {
      return multiply(input, matrix);
    };
  }
}

at::Tensor Block::Forward(const at::Tensor& x, MixerCache* cache) const {
  return Advance(Begin(x), 0, set_count(), cache).residual.view_as(x);
}

at::Tensor Block::Forward(const at::Tensor& x, const TokenTree& tree) const {
  State state = Begin(x);
  state.tree = &tree;
  return Advance(std::move(state), 0, set_count()).residual.view_as(x);
}

Block::State Block::Begin(const at::Tensor& x, int set) const {
  const at::Tensor rows = ops_->Activations(x);
  return {rows, ops_->Norm(rows, loaded_[set].norm_before, epsilon_), x.size(1)};
}

Block::State Block::Advance(State state, int first, int end, MixerCache* cache) const {
  for (int set = first; set < end; ++set) {
    const Loaded& own = loaded_[set];
    const at::Tensor input = std::exchange(state.input, {});
    at::Tensor y = own.product(input);
    if (own.bias.defined()) y.add_(own.bias);
    if (sets_[set].role == LayerSet::kIntoMixer) {
      state.input = state.tree != nullptr ? state.tree->Mix(*mixer_, input, y)
                                          : mixer_->Mix(input, y, state.tokens, cache);
    } else if (sets_[set].role == LayerSet::kGateUp) {
      state.input = ops_->Glu(y, activation_);
    } else {
      if (own.norm_after.defined()) y = ops_->Norm(y, own.norm_after, epsilon_);
      state.residual = y.add_(state.residual);
      if (set + 1 < set_count())
        state.input = ops_->Norm(y, loaded_[set + 1].norm_before, epsilon_);
    }
  }
  return state;
}

Block::Product SamplingProduct(const at::Tensor& weight, const Ops& ops,
                               at::ScalarType product_type) {
  const at::Tensor own = weight.to(ops.options(WeightType(product_type))).contiguous();
  if (product_type != at::kShort)
    return [&ops, own](const at::Tensor& input) { return ops.Linear(input, own); };
  return [rounded = std::make_shared<ShortOperand>(View(own))](const at::Tensor& input) {
    return rounded->Multiply(input.contiguous());
  };
}

}  // namespace quarry
