#pragma once

#include "quant/grid.h"
#include "quant/tunable.h"

namespace quarry {

// A matrix with SignRound's parameters: an offset for each weight and two shares for each group.
// Until they are moved it rounds to the nearest level.
class Rounding : public Tunable {
 public:
  // `weight` is contiguous, in any float type. bf16 is kept as it is, to spare memory.
  Rounding(const at::Tensor& weight, const Grid& grid);

  QuantizedMatrix Encode() const override;
  void Dequantize(const at::Tensor& dequantized) const override;
  // Uses only the gradient's sign.
  void Step(const at::Tensor& gradient, int64_t step, int64_t steps,
            const at::Tensor& dequantized) final;
  // "offsets", [outputs, inputs], and "ranges", a GroupRange for each group as [outputs, groups,
  // 4].
  std::map<std::string, at::Tensor> State() const final;

 protected:
  // This class's own loops need tensors on the CPU.
  virtual void Move(const at::Tensor& gradient, float rate, const at::Tensor& dequantized);

  Grid grid_;
  at::Tensor weight_;
  at::Tensor offsets_;
  at::Tensor ranges_;

 private:
  template <typename Visit>
  void ForEachRow(const Visit& visit) const;
};

}  // namespace quarry
