#pragma once

#include <optional>

#include "quant/cpu/byte_product.h"

namespace quarry {

// A product with weights that change at every step, which gathers their gradient. The backward
// products are taken in bytes, as their rounding is far below the noise of a batch.
class TunedLinear {
 public:
  // The forward product is taken in `product_type`, which may be at::kChar. Samples have `tokens`
  // rows.
  TunedLinear(int64_t outputs, int64_t inputs, at::ScalarType product_type, int64_t tokens);

  at::Tensor Apply(const at::Tensor& input);

  // Of all the products since the last Renew.
  const at::Tensor& gradient() const { return gradient_; }

  // fp32 [outputs, inputs]. Call Renew after writing to it.
  const at::Tensor& weight() const { return weight_; }
  void Renew();

 private:
  at::Tensor Forward(const at::Tensor& input);

  at::ScalarType product_type_;
  int64_t tokens_;
  at::Tensor weight_;
  at::Tensor gradient_;
  at::Tensor anchor_;
  // The weight as each product wants it, made on first use.
  at::Tensor narrow_;
  std::optional<ByteMatrix> forward_;
  std::optional<ByteMatrix> backward_;
  bool gathering_ = false;
};

}  // namespace quarry
