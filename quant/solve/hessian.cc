#include "quant/solve/hessian.h"

#include <format>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"

namespace quarry {
namespace {

// Empty unless the Hessian is plainly singular.
std::string WhySingular(const Matrix& hessian, int64_t tokens) {
  if (tokens < hessian.rows) {
    return std::format("it has {} inputs but saw {} tokens", hessian.rows, tokens);
  }
  int64_t dead = 0;
  int64_t twins = 0;
  for (int64_t i = 0; i < hessian.rows; ++i) {
    const double own = hessian.Row(i)[i];
    if (own == 0) ++dead;
    if (i == 0) continue;
    const double shared = hessian.Row(i)[i - 1];
    if (shared * shared > 0.999 * own * hessian.Row(i - 1)[i - 1]) ++twins;
  }
  if (dead > 0) return std::format("{} of its inputs were always zero", dead);
  return 2 * twins > hessian.rows ? "its input was the same for nearly every token" : "";
}

}  // namespace

// In fp32: a few tokens would set the range of bytes, by their squares.
void AddToHessian(const at::Tensor& x, const at::Tensor& hessian) {
  const int64_t size = x.size(1);
  const int64_t edge = size <= 2048 ? 192 : 512;
  const int64_t tiles = CeilDiv(size, edge);
  ParallelFor(tiles * tiles, [&, all = View(x)](int64_t i) {
    const int64_t row = i / tiles * edge;
    const int64_t column = i % tiles * edge;
    if (column > row) return;
    const Tile tile{row, std::min(edge, size - row), column, std::min(edge, size - column)};
    MultiplyInTask(all.Columns(tile.row, tile.rows).Transposed(),
                   all.Columns(tile.column, tile.columns), tile.Of(View(hessian)), /*add=*/true);
  });
}

Factor FactorFor(const std::string& layer, const at::Tensor& hessian, int64_t tokens,
                 int64_t group_size, Monitor& monitor) {
  // The fewer the tokens for each input, the more of the sums is chance, which the solution must
  // not follow.
  const double damping =
      std::max(0.01, 16 * static_cast<double>(hessian.size(0)) / static_cast<double>(tokens));
  Factor factor(hessian, group_size, damping);
  std::string why = WhySingular(View(hessian), tokens);
  if (why.empty() && factor.damping() > damping) why = "it could not be factored at first";
  if (!why.empty()) {
    monitor.Note(std::format("the Hessian of {} is singular, and was damped by {:.3g}: {}", layer,
                             factor.damping(), why));
  }
  return factor;
}

}  // namespace quarry
