#include "model/cpu/short_operand.h"

#include <algorithm>

#include "model/cpu/parallel.h"

namespace quarry {

std::unique_ptr<ShortRun[]> ToShortRuns(const Matrix& x, const float* factors, int64_t depth) {
  auto shorts = std::make_unique_for_overwrite<ShortRun[]>(CeilDiv(x.columns, depth) * x.rows);
  ParallelRows(x.rows, x.columns, [&](int64_t row) {
    for (int64_t k = 0; k < x.columns; k += depth) {
      ToShorts(x.Row(row) + k, factors == nullptr ? nullptr : factors + k,
               std::min(depth, x.columns - k), shorts[k / depth * x.rows + row]);
    }
  });
  return shorts;
}

ShortOperand::ShortOperand(const Matrix& matrix)
    : rows_(matrix.rows),
      runs_(CeilDiv(matrix.columns, kShortDepth)),
      panels_(std::make_unique_for_overwrite<ShortPanel[]>(CeilDiv(matrix.rows, kShortColumns) *
                                                           runs_)) {
  ShortPanel* panel = panels_.get();
  for (int64_t row = 0; row < matrix.rows; row += kShortColumns) {
    for (int64_t column = 0; column < matrix.columns; column += kShortDepth) {
      ToPanel(matrix.Row(row) + column, matrix.stride, std::min(kShortColumns, matrix.rows - row),
              nullptr, std::min(kShortDepth, matrix.columns - column), *panel++);
    }
  }
}

at::Tensor ShortOperand::Multiply(const at::Tensor& x) const {
  const Matrix a = View(x);
  const auto shorts = ToShortRuns(a, nullptr, kShortDepth);
  at::Tensor y = x.new_empty({a.rows, rows_});
  ParallelFor(CeilDiv(rows_, kShortColumns), [&, c = View(y)](int64_t panel) {
    const int64_t column = panel * kShortColumns;
    for (int64_t run = 0; run < runs_; ++run) {
      MultiplyShorts(std::span(&shorts[run * a.rows], a.rows), panels_[panel * runs_ + run],
                     std::min(kShortColumns, rows_ - column), c.data + column, c.stride, run > 0);
    }
  });
  return y;
}

void ShortOperand::Multiply(const Matrix& x, int64_t row, int64_t column, const Matrix& y) const {
  const auto shorts = std::make_unique_for_overwrite<ShortRun[]>(x.rows);
  for (int64_t k = 0; k < x.columns; k += kShortDepth) {
    for (int64_t i = 0; i < x.rows; ++i)
      ToShorts(x.Row(i) + k, nullptr, std::min(kShortDepth, x.columns - k), shorts[i]);
    for (int64_t j = 0; j < y.columns; j += kShortColumns) {
      MultiplyShorts(std::span(shorts.get(), x.rows),
                     panels_[(row + j) / kShortColumns * runs_ + (column + k) / kShortDepth],
                     std::min(kShortColumns, y.columns - j), y.data + j, y.stride, k > 0);
    }
  }
}

}  // namespace quarry
