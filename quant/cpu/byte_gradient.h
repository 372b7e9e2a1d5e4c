#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace quarry {

// The gradient of a linear layer's output, rounded to bytes for both backward products, which then
// run at twice the rate. Only signs are taken from them, and the rounding is far below the noise of
// a batch.
//
// It is held as token step * byte * channel step. The few tokens that dwarf the others, such as
// the first of each sample, stay in fp32: with them, all others would round to nothing.
class ByteGradient {
 public:
  // [tokens, outputs].
  explicit ByteGradient(const at::Tensor& gradient);

  // gradient * weight.
  at::Tensor OfInput(const at::Tensor& weight) const;

  // sum = gradientᵀ * input, or sum += that.
  void OfWeight(const at::Tensor& input, const at::Tensor& sum, bool add) const;

 private:
  at::Tensor bytes_;
  std::vector<float> token_steps_;
  std::vector<float> channel_steps_;
  // Their indices and rows.
  at::Tensor large_tokens_;
  at::Tensor large_rows_;
};

}  // namespace quarry
