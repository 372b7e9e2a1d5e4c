#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace quarry {

// The fastest that is at least as exact as bf16: that, where this CPU multiplies it natively;
// at::kShort, for MultiplyInShorts, with AVX2 alone; and otherwise fp32.
at::ScalarType FastProductType();

// The type in which weights are held for such products.
inline at::ScalarType WeightType(at::ScalarType product_type) {
  return product_type == at::kShort ? at::kFloat : product_type;
}

// A view of a row-major matrix, or of its transpose.
template <typename T>
struct MatrixView {
  T* data;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  bool transposed = false;

  MatrixView Transposed() const { return {data, columns, rows, stride, !transposed}; }

  MatrixView Rows(int64_t first, int64_t count) const {
    return {data + first * (transposed ? 1 : stride), count, columns, stride, transposed};
  }
  MatrixView Columns(int64_t first, int64_t count) const {
    return Transposed().Rows(first, count).Transposed();
  }

  // Of a view that is not transposed.
  T* Row(int64_t row) const { return data + row * stride; }
  char flag() const { return transposed ? 'T' : 'N'; }
};

using Matrix = MatrixView<float>;

// `tensor` has two dimensions, one of them with stride 1.
template <typename T = float>
MatrixView<T> View(const at::Tensor& tensor) {
  const int64_t rows = tensor.size(0);
  const int64_t columns = tensor.size(1);
  const bool transposed = tensor.stride(1) != 1 && columns > 1;
  TORCH_CHECK(!transposed || tensor.stride(0) == 1 || rows == 1);
  return {tensor.data_ptr<T>(), rows, columns,
          std::max(tensor.stride(transposed ? 1 : 0), transposed ? rows : columns), transposed};
}

// c = a * b, or c += a * b, in one task of a ParallelFor.
void MultiplyInTask(const Matrix& a, const Matrix& b, const Matrix& c, bool add = false);

// c = (a - 128) * b, likewise.
void MultiplyBytesInTask(const MatrixView<uint8_t>& a, const MatrixView<int8_t>& b,
                         const MatrixView<int32_t>& c);

struct Tile {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;

  template <typename T>
  MatrixView<T> Of(const MatrixView<T>& matrix) const {
    return matrix.Rows(row, rows).Columns(column, columns);
  }
};

// Cuts a product's result into tiles by its shape alone, and runs them in parallel.
void ForEachTile(int64_t rows, int64_t columns, const std::function<void(const Tile&)>& task);

// a * b on all threads. a and the result are fp32; a b in bf16 makes it a bf16 product.
at::Tensor Multiply(const at::Tensor& a, const at::Tensor& b);
void MultiplyInto(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool add);

// x * weightᵀ, of fp32 operands that are rounded to 16-bit integers. Its error is about a fifth of
// bf16's. Few rows would not repay the rounding, and are multiplied as they are.
at::Tensor MultiplyInShorts(const at::Tensor& x, const at::Tensor& weight);

// The same with about half of that error on a trained model's activations. A row's last digits then
// depend on the other rows.
at::Tensor MultiplyInFineShorts(const at::Tensor& x, const at::Tensor& weight);

// Several such products at once, so that small ones keep all threads busy too.
struct Factors {
  at::Tensor a;
  at::Tensor b;
  at::Tensor result;
};
void MultiplyEach(std::vector<Factors> products, bool add);

}  // namespace quarry
