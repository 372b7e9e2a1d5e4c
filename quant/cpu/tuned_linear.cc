#include "quant/cpu/tuned_linear.h"

#include <ATen/ops/empty.h>

#include "model/autograd.h"

namespace quarry {

TunedLinear::TunedLinear(int64_t outputs, int64_t inputs, at::ScalarType product_type,
                         int64_t tokens)
    : product_type_(product_type),
      tokens_(tokens),
      weight_(at::empty({outputs, inputs})),
      gradient_(at::empty({outputs, inputs})),
      anchor_(at::empty({0}).requires_grad_()) {}

void TunedLinear::Renew() {
  narrow_.reset();
  forward_.reset();
  backward_.reset();
  gathering_ = false;
}

at::Tensor TunedLinear::Apply(const at::Tensor& input) {
  // The first tuned set's input has no gradient, yet its backward must run.
  const bool first = !input.requires_grad();
  const auto backward = [this, input, first](const at::Tensor& gradient) {
    if (!first && !backward_)
      backward_.emplace(weight_, ChannelSteps(gradient, tokens_), Use::kGradient);
    const ByteRows bytes(gradient, first ? ChannelSteps(gradient, tokens_) : backward_->row_steps(),
                         Use::kGradient);
    bytes.TransposedTimes(input, gradient_, std::exchange(gathering_, true));
    return first ? at::Tensor() : bytes.Times(*backward_);
  };
  return Differentiable(first ? anchor_ : input, Forward(input.detach()), backward);
}

at::Tensor TunedLinear::Forward(const at::Tensor& input) {
  if (product_type_ == at::kShort) return MultiplyInShorts(input.contiguous(), weight_);
  if (product_type_ != at::kChar) {
    if (!narrow_.defined()) narrow_ = weight_.to(product_type_);
    return Multiply(input, narrow_.t());
  }
  if (!forward_) forward_.emplace(weight_.t(), ChannelSteps(input, tokens_, 0.4F));
  at::Tensor output = ByteRows(input, forward_->row_steps()).Times(*forward_);
  // A sample's first token can grow to thousands of times the others, and so would its noise.
  const auto firsts = [&](const at::Tensor& rows) { return rows.slice(0, 0, {}, tokens_); };
  MultiplyInto(firsts(input), weight_.t(), firsts(output), /*add=*/false);
  return output;
}

}  // namespace quarry
