#include "quant/sensitivity/gauge.h"

#include <ATen/ops/zeros.h>

#include "quant/by_rows.h"

namespace quarry {
namespace {

constexpr int64_t kBandWeights = 1 << 24;

}  // namespace

Gauge::Gauge(const at::Tensor& weight, std::span<const Grid> grids,
             const std::optional<Factor>& factor, const Backend& backend)
    : exact_(&backend.ops().exact()),
      band_rows_(std::max<int64_t>(1, kBandWeights / weight.size(1))),
      squares_(at::zeros({std::ssize(grids)}, exact_->options(at::kDouble))) {
  for (const at::Tensor& band : weight.split(band_rows_)) {
    const at::Tensor rows = band.to(at::kFloat).contiguous();
    std::vector<at::Tensor>& errors = errors_.emplace_back();
    errors.reserve(grids.size());
    for (const Grid& grid : grids) {
      const QuantizedMatrix rounded = factor ? backend.RoundOnFixedGrids(rows, grid, *factor)
                                             : backend.MakeRounding(rows, grid)->Encode();
      errors.push_back(rounded.Dequantize().sub(rows).to(at::kBFloat16));
    }
  }
}

void Gauge::Add(const at::Tensor& input, const at::Tensor& gradient) {
  const at::Tensor x = input.to(at::kFloat).t();
  const auto bands = gradient.to(at::kFloat).t().split(band_rows_);
  for (size_t band = 0; band < bands.size(); ++band) {
    const at::Tensor slopes = exact_->Linear(bands[band], x);
    for (int64_t grid = 0; const at::Tensor& error : errors_[band]) {
      squares_[grid++].add_(error.to(at::kFloat).mul_(slopes).sum(1).square_().sum(at::kDouble));
    }
  }
}

std::vector<double> Gauge::Sums() const {
  const at::Tensor sums = squares_.cpu().div(2);
  return {sums.const_data_ptr<double>(), sums.const_data_ptr<double>() + sums.numel()};
}

std::vector<Grid> FitGrids(TuningProblem problem, int set, std::vector<Grid> grids) {
  const int64_t inputs = LayerSets(problem.architecture, problem.unit)[set].inputs;
  for (Grid& grid : grids) {
    if (grid.group_size == 0) grid.group_size = inputs;
    if (inputs % grid.group_size != 0) return {};
    problem.grids = {{set, grid}};
    ChooseDivisors(problem);
    grid = problem.grids.at(set);
  }
  return grids;
}

}  // namespace quarry
