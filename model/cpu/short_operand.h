#pragma once

#include <memory>

#include "model/cpu/matmul.h"
#include "model/cpu/short_kernels.h"

namespace quarry {

// A matrix that is rounded to 16-bit integers once, for many products within one task.
class ShortOperand {
 public:
  explicit ShortOperand(const Matrix& matrix);

  // y = x * partᵀ, where the part begins at a panel's `row` and `column` of the matrix. Its columns
  // end with a panel's, and so must its rows for full speed.
  void Multiply(const Matrix& x, int64_t row, int64_t column, const Matrix& y) const;

 private:
  int64_t runs_;
  std::unique_ptr<ShortPanel[]> panels_;
};

}  // namespace quarry
