#include "quant/cuda/fp8_linear.h"

#include <ATen/ops/_scaled_mm.h>

#include <cmath>
#include <numbers>

#include "model/cuda/cuda_ops.h"
#include "quant/cuda/kernels.h"

namespace quarry {
namespace {

using Operand = Fp8Linear::Operand;

// What cuBLASLt asks of the sizes.
constexpr int64_t kAlign = 16;
constexpr int64_t kLeastSize = 1024;
// Tokens that are multiplied in bf16.
constexpr int64_t kGiants = 64;

at::Tensor Peaks(const at::Tensor& x) {
  at::Tensor peaks = x.new_empty({x.size(0)}, at::kFloat);
  cuda::FindPeaks(RowsOf(x), peaks.data_ptr<float>());
  return peaks;
}

Operand Convert(const at::Tensor& x, const at::Tensor& peaks, bool straight, float room = 1) {
  Operand operand{straight ? x.new_empty(x.sizes(), at::kFloat8_e4m3fn) : at::Tensor(),
                  x.new_empty({x.size(1), x.size(0)}, at::kFloat8_e4m3fn), peaks.new_empty({})};
  cuda::ChooseStep(peaks.const_data_ptr<float>(), peaks.numel(), room,
                   operand.step.data_ptr<float>());
  cuda::ToFp8(RowsOf(x), peaks.const_data_ptr<float>(), operand.step.const_data_ptr<float>(),
              straight ? static_cast<uint8_t*>(operand.bytes.data_ptr()) : nullptr,
              static_cast<uint8_t*>(operand.transposed.data_ptr()));
  return operand;
}

// result = a * bᵀ.
at::Tensor Multiply(const at::Tensor& a, const at::Tensor& a_step, const at::Tensor& b,
                    const at::Tensor& b_step, at::Tensor result = {}) {
  if (!result.defined()) result = a.new_empty({a.size(0), b.size(0)}, at::kBFloat16);
  return at::_scaled_mm_out(result, a, b.t(), a_step, b_step, {}, {}, at::kBFloat16,
                            /*use_fast_accum=*/true);
}

at::Tensor WithRows(at::Tensor all, const at::Tensor& rows, const at::Tensor& values) {
  cuda::PlaceRows(RowsOf(values), rows.const_data_ptr<int64_t>(), RowsOf(all));
  return all;
}

}  // namespace

bool Fp8Linear::Suits(const LinearShape& shape) {
  return std::min(shape.outputs, shape.inputs) >= kLeastSize &&
         (shape.outputs | shape.inputs) % kAlign == 0;
}

void Fp8Linear::Renew(int64_t step) {
  TunedLinear::Renew(step);
  step_ = step;
  narrow_ = {};
}

TunedLinear::Product Fp8Linear::Forward(const at::Tensor& input) {
  if (input.size(0) < 2 * kLeastSize || input.size(0) % kAlign != 0)
    return TunedLinear::Forward(input);
  const bool coarse = shape().coarse;
  if (!narrow_.step.defined()) {
    // Another scale at each step makes the weights' rounding noise, where it would be a bias that
    // the steps learn to offset.
    const double dither = std::fmod(static_cast<double>(step_) * std::numbers::phi, 1.0);
    narrow_ = Convert(weight(), Peaks(weight()), coarse, static_cast<float>(std::exp2(dither)));
  }
  const at::Tensor peaks = Peaks(input);
  const at::Tensor giants = std::get<1>(peaks.topk(kGiants));
  const at::Tensor exact = input.index_select(0, giants);
  Operand x = Convert(input, peaks.index_fill_(0, giants, -1), coarse);
  at::Tensor output = coarse ? WithRows(Multiply(x.bytes, x.step, narrow_.bytes, narrow_.step),
                                        giants, exact.mm(weight().t()))
                             : input.mm(weight().t());
  x.bytes.reset();
  return {
      std::move(output), [this, x, giants, exact](const at::Tensor& slope, bool add, bool onward) {
        const Operand dy = Convert(slope, Peaks(slope).index_fill_(0, giants, -1), onward);
        const at::Tensor exact_slope = slope.index_select(0, giants);
        const at::Tensor own =
            Multiply(dy.transposed, dy.step, x.transposed, x.step, add ? at::Tensor() : gradient());
        if (add) gradient().add_(own);
        gradient().addmm_(exact_slope.t(), exact);
        if (!onward) return at::Tensor();
        return WithRows(Multiply(dy.bytes, dy.step, narrow_.transposed, narrow_.step), giants,
                        exact_slope.mm(weight()));
      }};
}

}  // namespace quarry
