#include "quant/cpu/byte_linear.h"

namespace quarry {

void ByteLinear::Renew(int64_t step) {
  TunedLinear::Renew(step);
  narrow_.reset();
  forward_.reset();
  backward_.reset();
}

TunedLinear::Product ByteLinear::Forward(const at::Tensor& input) {
  return {Output(input), [this, input](const at::Tensor& slope, bool add, bool onward) {
            const int64_t tokens = shape().tokens;
            if (!onward) {
              ByteRows(slope, ChannelSteps(slope, tokens), Use::kGradient)
                  .TransposedTimes(input, gradient(), add);
              return at::Tensor();
            }
            if (!backward_)
              backward_.emplace(weight(), ChannelSteps(slope, tokens), Use::kGradient);
            const ByteRows bytes(slope, backward_->row_steps(), Use::kGradient);
            bytes.TransposedTimes(input, gradient(), add);
            return bytes.Times(*backward_);
          }};
}

at::Tensor ByteLinear::Output(const at::Tensor& input) {
  const int64_t tokens = shape().tokens;
  if (!shape().coarse) {
    if (shape().product_type == at::kShort) return MultiplyInShorts(input.contiguous(), weight());
    if (!narrow_.defined()) narrow_ = weight().to(shape().product_type);
    return Multiply(input, narrow_.t());
  }
  if (!forward_) forward_.emplace(weight().t(), ChannelSteps(input, tokens, 0.4F));
  at::Tensor output = ByteRows(input, forward_->row_steps()).Times(*forward_);
  // A sample's first token can grow to thousands of times the others, and so would its noise.
  const auto firsts = [&](const at::Tensor& rows) { return rows.slice(0, 0, {}, tokens); };
  MultiplyInto(firsts(input), weight().t(), firsts(output), /*add=*/false);
  return output;
}

}  // namespace quarry
