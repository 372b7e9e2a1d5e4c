#pragma once

#include "quant/grid.h"
#include "quant/quantized_matrix.h"

namespace quarry {

// A matrix with SignRound's parameters: an offset for each weight and two shares for each group.
// Until they are moved it rounds to the nearest level.
class Rounding {
 public:
  // `weight` is contiguous fp32.
  Rounding(at::Tensor weight, const Grid& grid);

  QuantizedMatrix Encode() const;
  void Dequantize(const at::Tensor& dequantized) const;

  // One signed step, from the gradient of the dequantized weights, which it then renews.
  void Step(const at::Tensor& gradient, float rate, const at::Tensor& dequantized);

  const at::Tensor& weight() const { return weight_; }
  // The parameters, which the caller may save or overwrite: [outputs, inputs], and a GroupRange
  // for each group as [outputs, groups, 4].
  const at::Tensor& offsets() const { return offsets_; }
  const at::Tensor& ranges() const { return ranges_; }

 private:
  template <typename Visit>
  void ForEachRow(const Visit& visit) const;

  Grid grid_;
  at::Tensor weight_;
  at::Tensor offsets_;
  at::Tensor ranges_;
};

}  // namespace quarry
