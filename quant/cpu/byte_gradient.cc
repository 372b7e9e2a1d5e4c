#include "quant/cpu/byte_gradient.h"

#include <ATen/ops/tensor.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <numeric>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/kernels.h"

namespace quarry {
namespace {

// Without VNNI, pairs of products are summed in 16 bits, which 255 * 64 * 2 just fits.
constexpr float kSignedLimit = 64;
constexpr float kLargeToken = 8;
constexpr float kTiny = 1e-30F;

std::vector<float> Reciprocals(std::vector<float> values) {
  for (float& value : values) value = 1 / value;
  return values;
}

// The typical size of each column, from a sample of the rows.
std::vector<float> ColumnSizes(const Matrix& matrix) {
  constexpr int64_t kSampledRows = 48;
  const int64_t stride = (matrix.rows / kSampledRows) | 1;
  std::vector<float> sizes(matrix.columns);
  for (int64_t row = stride / 2; row < matrix.rows; row += stride) {
    GetQuantKernels().add_magnitudes(matrix.Row(row), matrix.columns, sizes.data());
  }
  // A column that is quiet in the sample must not be blown up where it does speak.
  const float floor = kTiny + std::reduce(sizes.begin(), sizes.end()) / (8.0F * matrix.columns);
  for (float& size : sizes) size += floor;
  return sizes;
}

// result (+)= diag(result_steps) * bytes * diag(inner_steps) * other.
void MultiplyBytes(const MatrixView<uint8_t>& bytes, const std::vector<float>& result_steps,
                   const std::vector<float>& inner_steps, const at::Tensor& other,
                   const Matrix& result, bool add) {
  const QuantKernels& kernels = GetQuantKernels();
  const Matrix floats = View(other);
  const int64_t width = floats.columns;

  constexpr int64_t kRun = 128;
  std::vector<float> peaks(CeilDiv(floats.rows, kRun) * width, kTiny);
  ParallelFor(CeilDiv(floats.rows, kRun), [&](int64_t run) {
    for (int64_t row = run * kRun; row < std::min(floats.rows, (run + 1) * kRun); ++row) {
      kernels.raise_peaks(floats.Row(row), inner_steps[row], width, &peaks[run * width]);
    }
  });
  std::vector<float> column_steps(width);
  for (size_t run = 0; run < peaks.size(); run += width) {
    kernels.raise_peaks(&peaks[run], 1 / kSignedLimit, width, column_steps.data());
  }
  const std::vector<float> factors = Reciprocals(column_steps);
  const at::Tensor storage = other.new_empty(other.sizes(), at::kChar);
  const MatrixView<int8_t> rounded = View<int8_t>(storage);
  ParallelRows(floats.rows, width, [&](int64_t row) {
    kernels.to_signed(floats.Row(row), inner_steps[row], factors.data(), width, rounded.Row(row));
  });

  ForEachTile(result.rows, result.columns, [&](const Tile& tile) {
    thread_local std::vector<int32_t> sums;
    sums.resize(std::max<size_t>(sums.size(), tile.rows * tile.columns));
    const auto a = bytes.Rows(tile.row, tile.rows);
    const auto b = rounded.Columns(tile.column, tile.columns);
    const int32_t no_offset = 0;
    TORCH_CHECK(dnnl_gemm_u8s8s32(a.flag(), b.flag(), 'F', tile.rows, tile.columns, a.columns, 1,
                                  a.data, a.stride, 128, b.data, b.stride, 0, 0, sums.data(),
                                  tile.columns, &no_offset) == dnnl_success);
    for (int64_t row = 0; row < tile.rows; ++row) {
      kernels.from_sums(&sums[row * tile.columns], result_steps[tile.row + row],
                        &column_steps[tile.column], tile.columns, add, tile.Of(result).Row(row));
    }
  });
}

}  // namespace

ByteGradient::ByteGradient(const at::Tensor& gradient)
    : bytes_(gradient.new_empty(gradient.sizes(), at::kByte)),
      token_steps_(gradient.size(0)),
      channel_steps_(ColumnSizes(View(gradient))) {
  const QuantKernels& kernels = GetQuantKernels();
  const Matrix floats = View(gradient);
  const MatrixView<uint8_t> bytes = View<uint8_t>(bytes_);
  const std::vector<float> factors = Reciprocals(channel_steps_);
  ParallelRows(floats.rows, floats.columns, [&](int64_t row) {
    token_steps_[row] =
        kernels.to_unsigned(floats.Row(row), factors.data(), floats.columns, bytes.Row(row));
  });

  std::vector<float> sorted = token_steps_;
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, median);
  std::vector<int64_t> large;
  for (int64_t row = 0; row < floats.rows; ++row) {
    if (token_steps_[row] <= kLargeToken * *median) continue;
    large.push_back(row);
    token_steps_[row] = 0;
  }
  large_tokens_ = at::tensor(large, at::kLong);
  large_rows_ = gradient.index_select(0, large_tokens_);
}

at::Tensor ByteGradient::OfInput(const at::Tensor& weight) const {
  at::Tensor result = weight.new_empty({bytes_.size(0), weight.size(1)});
  MultiplyBytes(View<uint8_t>(bytes_), token_steps_, channel_steps_, weight, View(result), false);
  if (large_tokens_.numel() > 0)
    result.index_copy_(0, large_tokens_, Multiply(large_rows_, weight));
  return result;
}

void ByteGradient::OfWeight(const at::Tensor& input, const at::Tensor& sum, bool add) const {
  MultiplyBytes(View<uint8_t>(bytes_).Transposed(), channel_steps_, token_steps_, input, View(sum),
                add);
  if (large_tokens_.numel() > 0) {
    MultiplyInto(large_rows_.t(), input.index_select(0, large_tokens_), sum, /*add=*/true);
  }
}

}  // namespace quarry
