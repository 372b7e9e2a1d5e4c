#include "model/cpu/short_operand.h"

#include <algorithm>

#include "model/cpu/parallel.h"

namespace quarry {

ShortOperand::ShortOperand(const Matrix& matrix)
    : runs_(CeilDiv(matrix.columns, kShortDepth)),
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
