#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace quarry {

// From the gradient of an operation's output, to that of its input.
using Backward = std::function<at::Tensor(const at::Tensor& gradient)>;

// Makes `output`, which was computed outside autograd, a function of `input`. `backward` must not
// hold `output` itself, only an alias of it, or neither would be freed.
at::Tensor Differentiable(const at::Tensor& input, at::Tensor output, Backward backward);

}  // namespace quarry
