#include "quant/refinement.h"

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/kernels.h"

namespace quarry {

Refinement::Refinement(const QuantizedMatrix& start)
    : grid_(start.grid),
      inputs_(start.codes.size(1)),
      zeros_(start.zeros),
      scales_(start.scales.clone()),
      levels_(InGroups(start.codes.to(at::kFloat), grid_.group_size)),
      lowest_(zeros_.to(at::kFloat).neg_()),
      highest_(lowest_.add(grid_.top())),
      scale_squares_(scales_.new_zeros(scales_.sizes())),
      level_squares_(levels_.new_zeros(start.codes.sizes())) {
  levels_.add_(lowest_.unsqueeze(2)).flatten(1).slice(1, inputs_).zero_();
  const at::Tensor in_use = levels_.any(2);
  lowest_.mul_(in_use);
  highest_.mul_(in_use);
}

QuantizedMatrix Refinement::Encode() const {
  const at::Tensor codes = levels_.round().add_(zeros_.unsqueeze(2)).to(at::kByte).flatten(1);
  return {grid_, codes.slice(1, 0, inputs_).contiguous(), scales_.to(at::kHalf).to(at::kFloat),
          zeros_};
}

void Refinement::Dequantize(const at::Tensor& dequantized) const {
  dequantized.copy_(Encode().Dequantize());
}

std::map<std::string, at::Tensor> Refinement::State() const {
  return {{"levels", levels_},
          {"exact_scales", scales_},
          {"level_squares", level_squares_},
          {"scale_squares", scale_squares_}};
}

void Refinement::Step(const at::Tensor& gradient, int64_t step, int64_t steps,
                      const at::Tensor& dequantized) {
  // Over all steps, a level can go half of its reach. The coarser the grid, the more the solver
  // left to gain.
  const float reach = grid_.bits == 2 ? 2.6F : 2;
  const float stretch = 0.9F / static_cast<float>(1 << grid_.bits);
  const auto rate = static_cast<float>(steps - step) / static_cast<float>(steps * steps);
  Move(gradient, {reach * rate, stretch * rate, std::max(0.02F, 1 / static_cast<float>(step + 1))},
       dequantized);
}

void Refinement::Move(const at::Tensor& gradient, const RefinementRates& rates,
                      const at::Tensor& dequantized) {
  const QuantKernels& kernels = GetQuantKernels();
  const Matrix levels = View(levels_.flatten(1));
  ParallelRows(levels.rows, levels.columns, [&](int64_t i) {
    const auto row = [i](const at::Tensor& matrix) { return View(matrix).Row(i); };
    kernels.refine_step({grid_, inputs_, levels.Row(i), row(level_squares_), row(scales_),
                         row(scale_squares_), row(lowest_), row(highest_)},
                        row(gradient), rates, row(dequantized));
  });
}

}  // namespace quarry
