#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace quarry {

// A layer's Hessian (inputᵀ * input), damped and factored for rounding its columns in one order.
// Rounding column k to the nearest level, after it has taken in feedback[k, j] times the error of
// every earlier column j, adds importance[k] times the squared miss to the layer's output error.
class Factor {
 public:
  // Strong inputs go first, while there are many left to make up for them. With a `group_size`, a
  // group's columns stay together; with 0 they need not. Only the Hessian's lower triangle is read,
  // and the upper one is overwritten.
  Factor(const at::Tensor& hessian, int64_t group_size, double damping);

  // Column indices. The other two are in this order.
  const at::Tensor& order() const { return order_; }
  const at::Tensor& feedback() const { return feedback_; }
  const at::Tensor& importance() const { return importance_; }

  // Above what was asked for if the Hessian could not be factored with that.
  double damping() const { return damping_; }

  // rows * Hessian⁻¹, in the columns' own order.
  at::Tensor Solve(const at::Tensor& rows) const;

  Factor OnHost() const;

 private:
  at::Tensor order_;
  at::Tensor feedback_;
  at::Tensor importance_;
  double damping_;
};

}  // namespace quarry
