#pragma once

#include <map>
#include <string>

#include "quant/quantized_matrix.h"

namespace quarry {

// A quantized matrix with parameters that a gradient can move.
class Tunable {
 public:
  virtual ~Tunable() = default;

  virtual QuantizedMatrix Encode() const = 0;
  virtual void Dequantize(const at::Tensor& dequantized) const = 0;

  // Takes step `step` of `steps`, from the gradient of the dequantized weights, which it then
  // renews. The gradient may be off by a positive factor that is the same at every step.
  virtual void Step(const at::Tensor& gradient, int64_t step, int64_t steps,
                    const at::Tensor& dequantized) = 0;

  // All that steps change, by name. The caller may save or overwrite it.
  virtual std::map<std::string, at::Tensor> State() const = 0;
};

}  // namespace quarry
