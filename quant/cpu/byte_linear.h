#pragma once

#include <optional>

#include "quant/cpu/byte_product.h"
#include "quant/tuned_linear.h"

namespace quarry {

// With fp32 weights, and products in bytes.
class ByteLinear final : public TunedLinear {
 public:
  explicit ByteLinear(const LinearShape& shape) : TunedLinear(shape, at::kFloat) {}

  void Renew(int64_t step) override;

 private:
  Product Forward(const at::Tensor& input) override;
  at::Tensor Output(const at::Tensor& input);

  // The weight as each product wants it, made on first use.
  at::Tensor narrow_;
  std::optional<ByteMatrix> forward_;
  std::optional<ByteMatrix> backward_;
};

}  // namespace quarry
