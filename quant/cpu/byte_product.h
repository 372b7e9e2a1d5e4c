#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "model/cpu/matmul.h"

namespace quarry {

// Matrix products of operands that are rounded to bytes, at twice the rate of fp32 or bf16. Their
// error of a few percent is noise, so they suit results that are averaged over many tokens.

// The typical size of each column, to the given power. Dividing by it evens out the channels of
// one operand, and at a power near 0.5 shares their spread with the other. Samples have `tokens`
// rows, and their first is never typical.
std::vector<float> ChannelSteps(const at::Tensor& rows, int64_t tokens, float power = 1);

// Where it is faster, the operands of a gradient's products keep six bits, not seven and eight.
// Both operands of a product must be for the same use.
enum class Use { kValues, kGradient };

// The right operand: diag(row_steps) * matrix, held as byte * column step.
class ByteMatrix {
 public:
  // `matrix` is fp32, and for values may be a transpose.
  ByteMatrix(const at::Tensor& matrix, std::vector<float> row_steps, Use use = Use::kValues);

  const std::vector<float>& row_steps() const { return row_steps_; }

 private:
  friend class ByteRows;

  // One tile of result (+)= diag(steps) * left * this.
  void Multiply(const MatrixView<uint8_t>& left, const std::vector<float>& steps, const Tile& tile,
                const Matrix& result, bool add) const;

  Use use_;
  std::vector<float> row_steps_;
  std::vector<float> column_steps_;
  at::Tensor bytes_;
};

// The left operand: one row for each token, held as token step * byte * channel step.
class ByteRows {
 public:
  ByteRows(const at::Tensor& rows, std::vector<float> channel_steps, Use use = Use::kValues);

  // rows * matrix. The matrix's row steps must be these channel steps.
  at::Tensor Times(const ByteMatrix& matrix) const;

  // sum = rowsᵀ * other, or sum += that.
  // The few tokens that dwarf the others, such as the first of each sample, are multiplied in
  // fp32: beside them, all others would round to nothing.
  void TransposedTimes(const at::Tensor& other, const at::Tensor& sum, bool add) const;

 private:
  Use use_;
  at::Tensor rows_;
  at::Tensor bytes_;
  std::vector<float> token_steps_;
  std::vector<float> channel_steps_;
};

}  // namespace quarry
