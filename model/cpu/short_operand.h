#pragma once

#include <memory>

#include "model/cpu/matmul.h"
#include "model/cpu/short_kernels.h"

namespace quarry {

// On all threads: every row's first run of `depth` values, then every row's second, and so on.
// `factors` is null, or has one for each column.
std::unique_ptr<ShortRun[]> ToShortRuns(const Matrix& x, const float* factors, int64_t depth);

// A matrix that is rounded to 16-bit integers once, for many products.
class ShortOperand {
 public:
  explicit ShortOperand(const Matrix& matrix);

  // x * matrixᵀ on all threads, for few rows. Each row's result depends on that row alone.
  at::Tensor Multiply(const at::Tensor& x) const;

  // y = x * partᵀ in one task, where the part begins at a panel's `row` and `column` of the matrix.
  // Its columns end with a panel's, and so must its rows for full speed.
  void Multiply(const Matrix& x, int64_t row, int64_t column, const Matrix& y) const;

 private:
  int64_t rows_;
  int64_t runs_;
  std::unique_ptr<ShortPanel[]> panels_;
};

}  // namespace quarry
