#pragma once

#include "quant/tuned_linear.h"

namespace quarry {

// With bf16 weights, and products in E4M3 at twice the rate of bf16. Each operand has one scale, so
// the few tokens that dwarf the others are left out and multiplied in bf16.
class Fp8Linear final : public TunedLinear {
 public:
  // Whether a matrix is large enough to repay the conversions.
  static bool Suits(const LinearShape& shape);

  Fp8Linear(const LinearShape& shape, at::Device device)
      : TunedLinear(shape, at::TensorOptions(device).dtype(at::kBFloat16)) {}

  void Renew(int64_t step) override;

  // Each matrix times `step` is what it stands for. Those not asked for are undefined.
  struct Operand {
    at::Tensor bytes;
    at::Tensor transposed;
    at::Tensor step;
  };

 private:
  Product Forward(const at::Tensor& input) override;

  int64_t step_ = 0;
  // Made on first use.
  Operand narrow_;
};

}  // namespace quarry
