#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace quarry {

struct LinearShape {
  int64_t outputs = 0;
  int64_t inputs = 0;
  // Rows in each sample.
  int64_t tokens = 0;
  at::ScalarType product_type = at::kFloat;
  // The forward product may be taken in 8 bits. That is lost in the error of a coarse grid, but
  // would drown a fine one's.
  bool coarse = false;
};

// A product with weights that change at every step, which gathers their gradient. Subclasses take
// the backward products in 8 bits, as that rounding is far below the noise of a batch.
class TunedLinear {
 public:
  // `options` are those of the weight and its gradient.
  TunedLinear(const LinearShape& shape, const at::TensorOptions& options);
  virtual ~TunedLinear() = default;

  at::Tensor Apply(const at::Tensor& input);

  // Of all the products since the last Renew.
  const at::Tensor& gradient() const { return gradient_; }

  // [outputs, inputs]. After writing to it, call Renew with the number of the step that is to come.
  const at::Tensor& weight() const { return weight_; }
  virtual void Renew(int64_t /*step*/) { gathering_ = false; }

 protected:
  struct Product {
    at::Tensor output;
    // From the output's gradient: sets or adds to `gradient()`, and gives the input's if `onward`.
    std::function<at::Tensor(const at::Tensor& slope, bool add, bool onward)> backward;
  };
  virtual Product Forward(const at::Tensor& input);

  const LinearShape& shape() const { return shape_; }

 private:
  LinearShape shape_;
  at::Tensor weight_;
  at::Tensor gradient_;
  at::Tensor anchor_;
  bool gathering_ = false;
};

}  // namespace quarry
