#pragma once

#include <optional>
#include <span>
#include <vector>

#include "quant/problem.h"

namespace quarry {

// Measures what rounding some rows of weights on each of several grids would cost the model.
//
// To second order, KL rises by half the mean square of ⟨∂loss/∂W, ΔW⟩ if the loss's labels are
// drawn from the model itself. Rows err independently, so each is squared by itself, which takes
// far fewer samples. Tokens are summed first, as one key's error reaches many of them.
class Gauge {
 public:
  // With a factor, the weights are rounded with error feedback. `weight` is on the device.
  Gauge(const at::Tensor& weight, std::span<const Grid> grids, const std::optional<Factor>& factor,
        const Backend& backend);

  // `input` is what the weights read, and `gradient` the loss's by their product. Both have a row
  // for each token, and cover whole samples.
  void Add(const at::Tensor& input, const at::Tensor& gradient);

  // For each grid: the KL, summed over all tokens so far.
  std::vector<double> Sums() const;

 private:
  const Ops* exact_;
  int64_t band_rows_;
  // For each band of rows, and each grid: ΔW.
  std::vector<std::vector<at::Tensor>> errors_;
  at::Tensor squares_;
};

// The grids as one of the problem's sets would have them, where a group size of zero stands for a
// whole row. None if one does not fit the set.
std::vector<Grid> FitGrids(TuningProblem problem, int set, std::vector<Grid> grids);

}  // namespace quarry
