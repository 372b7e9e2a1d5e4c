#include "model/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

namespace quarry {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Operation : torch::CustomClassHolder {
  at::Tensor output;
  Backward backward;
};

struct Recorded : torch::autograd::Function<Recorded> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/,
                            const c10::intrusive_ptr<Operation>& operation) {
    context->saved_data["operation"] = c10::IValue::make_capsule(operation);
    return std::move(operation->output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto operation = context->saved_data["operation"].toCapsule();
    // Taken out, so that what it holds is freed as the backward pass moves on.
    const Backward run = std::exchange(static_cast<Operation&>(*operation).backward, nullptr);
    return {run(gradients[0].contiguous()), at::Tensor()};
  }
};

}  // namespace

at::Tensor Differentiable(const at::Tensor& input, at::Tensor output, Backward backward) {
  if (!input.requires_grad() || !at::GradMode::is_enabled()) return output;
  const auto operation = c10::make_intrusive<Operation>();
  operation->output = std::move(output);
  operation->backward = std::move(backward);
  return Recorded::apply(input, operation);
}

}  // namespace quarry
