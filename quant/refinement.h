#pragma once

#include "quant/group.h"
#include "quant/tunable.h"

namespace quarry {

// A solved matrix that gradient steps improve. They move each scale a little, and each level from
// the middle of its cell, so that a code changes only if its gradient stands out from the noise.
// Signs alone would not do: most gradients are tiny, and would outvote the rare ones that count.
// Groups that are all zero stay so.
class Refinement : public Tunable {
 public:
  // On an integer grid.
  explicit Refinement(const QuantizedMatrix& start);

  QuantizedMatrix Encode() const override;
  void Dequantize(const at::Tensor& dequantized) const override;
  void Step(const at::Tensor& gradient, int64_t step, int64_t steps,
            const at::Tensor& dequantized) override;
  std::map<std::string, at::Tensor> State() const override;

 protected:
  // This class's own loops need tensors on the CPU.
  virtual void Move(const at::Tensor& gradient, const RefinementRates& rates,
                    const at::Tensor& dequantized);

  Grid grid_;
  int64_t inputs_;
  at::Tensor zeros_;
  // Neither is rounded: [outputs, groups], and [outputs, groups, group size].
  at::Tensor scales_;
  at::Tensor levels_;
  // [outputs, groups].
  at::Tensor lowest_;
  at::Tensor highest_;
  at::Tensor scale_squares_;
  at::Tensor level_squares_;
};

}  // namespace quarry
