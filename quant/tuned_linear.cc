#include "quant/tuned_linear.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "model/autograd.h"

namespace quarry {

TunedLinear::TunedLinear(const LinearShape& shape, const at::TensorOptions& options)
    : shape_(shape),
      weight_(at::empty({shape.outputs, shape.inputs}, options)),
      gradient_(at::empty(weight_.sizes(), options)),
      anchor_(at::empty({0}, options).requires_grad_()) {}

at::Tensor TunedLinear::Apply(const at::Tensor& input) {
  // The first tuned set's input has no gradient, yet its backward must run.
  const bool onward = input.requires_grad();
  Product product = Forward(input.detach());
  return Differentiable(
      onward ? input : anchor_, std::move(product.output),
      [this, onward, backward = std::move(product.backward)](const at::Tensor& slope) {
        return backward(slope, std::exchange(gathering_, true), onward);
      });
}

TunedLinear::Product TunedLinear::Forward(const at::Tensor& input) {
  return {input.mm(weight_.t()), [this, input](const at::Tensor& slope, bool add, bool onward) {
            gradient_.addmm_(slope.t(), input, /*beta=*/add ? 1 : 0);
            return onward ? slope.mm(weight_) : at::Tensor();
          }};
}

}  // namespace quarry
