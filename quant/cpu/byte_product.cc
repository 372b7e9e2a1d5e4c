#include "quant/cpu/byte_product.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/cpu/parallel.h"
#include "quant/cpu/kernels.h"
#include "quant/cpu/rough_product.h"

namespace quarry {
namespace {

// Without VNNI, pairs of products are summed in 16 bits, which 255 * 64 * 2 just fits.
constexpr float kSignedLimit = 64;
constexpr float kLargeToken = 8;
constexpr float kTiny = 1e-30F;

bool IsRough(Use use) { return use == Use::kGradient && FastProductType() == at::kShort; }

std::vector<float> Reciprocals(std::vector<float> values) {
  for (float& value : values) value = 1 / value;
  return values;
}

// The largest of |matrix| * row factor in each column, divided by `limit`.
std::vector<float> ColumnSteps(const Matrix& matrix, const std::vector<float>& row_factors,
                               float limit) {
  constexpr int64_t kRun = 128;
  const QuantKernels& kernels = GetQuantKernels();
  const int64_t width = matrix.columns;
  std::vector<float> peaks(CeilDiv(matrix.rows, kRun) * width, kTiny);
  ParallelFor(CeilDiv(matrix.rows, kRun), [&](int64_t run) {
    for (int64_t row = run * kRun; row < std::min(matrix.rows, (run + 1) * kRun); ++row) {
      kernels.raise_peaks(matrix.Row(row), row_factors[row], width, &peaks[run * width]);
    }
  });
  std::vector<float> steps(width);
  for (size_t run = 0; run < peaks.size(); run += width) {
    kernels.raise_peaks(&peaks[run], 1 / limit, width, steps.data());
  }
  return steps;
}

}  // namespace

std::vector<float> ChannelSteps(const at::Tensor& rows, int64_t tokens, float power) {
  constexpr int64_t kSampledRows = 48;
  const Matrix matrix = View(rows);
  const int64_t stride = (matrix.rows / kSampledRows) | 1;
  std::vector<float> sizes(matrix.columns);
  for (int64_t row = stride / 2; row < matrix.rows; row += stride) {
    if (row % tokens == 0) continue;
    GetQuantKernels().add_magnitudes(matrix.Row(row), matrix.columns, sizes.data());
  }
  // A column that is quiet in the sample must not be blown up where it does speak.
  const float mean = std::reduce(sizes.begin(), sizes.end()) / static_cast<float>(matrix.columns);
  for (float& size : sizes) size = std::pow(size / (mean + kTiny) + 0.125F, power);
  return sizes;
}

ByteMatrix::ByteMatrix(const at::Tensor& matrix, std::vector<float> row_steps, Use use)
    : use_(use), row_steps_(std::move(row_steps)), column_steps_(matrix.size(1)) {
  const QuantKernels& kernels = GetQuantKernels();
  if (View(matrix).transposed) {
    const Matrix floats = View(matrix.t());
    bytes_ = matrix.new_empty({floats.rows, floats.columns}, at::kChar).t();
    ParallelRows(floats.rows, floats.columns, [&, bytes = View<int8_t>(bytes_.t())](int64_t i) {
      const float peak = kernels.peak(floats.Row(i), row_steps_.data(), floats.columns);
      column_steps_[i] = (peak + kTiny) / kSignedLimit;
      kernels.to_signed(floats.Row(i), 1 / column_steps_[i], row_steps_.data(), floats.columns,
                        bytes.Row(i));
    });
    return;
  }
  const Matrix floats = View(matrix);
  column_steps_ = ColumnSteps(floats, row_steps_, IsRough(use) ? kRoughLimit : kSignedLimit);
  const std::vector<float> factors = Reciprocals(column_steps_);
  bytes_ = matrix.new_empty(matrix.sizes(), at::kChar);
  ParallelRows(floats.rows, floats.columns, [&, bytes = View<int8_t>(bytes_)](int64_t i) {
    kernels.to_signed(floats.Row(i), row_steps_[i], factors.data(), floats.columns, bytes.Row(i));
  });
}

void ByteMatrix::Multiply(const MatrixView<uint8_t>& left, const std::vector<float>& steps,
                          const Tile& tile, const Matrix& result, bool add) const {
  // Where they can, the sums take the result's place, which spares the caches.
  const Matrix own = tile.Of(result);
  MatrixView<int32_t> sums{reinterpret_cast<int32_t*>(own.data), tile.rows, tile.columns,
                           own.stride};
  thread_local std::vector<int32_t> buffer;
  if (add || IsRough(use_)) {
    sums.stride = CeilDiv(tile.columns, kRoughColumns) * kRoughColumns;
    buffer.resize(std::max<size_t>(buffer.size(), (tile.rows + kRoughRows) * sums.stride));
    sums.data = buffer.data();
  }

  const auto a = left.Rows(tile.row, tile.rows);
  const auto b = View<int8_t>(bytes_).Columns(tile.column, tile.columns);
  if (IsRough(use_)) {
    MultiplyRoughly({tile.rows, tile.columns, a.columns, a.data, a.stride, a.transposed, b.data,
                     b.stride, sums.data, sums.stride});
  } else {
    MultiplyBytesInTask(a, b, sums);
  }

  const QuantKernels& kernels = GetQuantKernels();
  for (int64_t row = 0; row < tile.rows; ++row) {
    kernels.from_sums(sums.Row(row), steps[tile.row + row], &column_steps_[tile.column],
                      tile.columns, add, own.Row(row));
  }
}

ByteRows::ByteRows(const at::Tensor& rows, std::vector<float> channel_steps, Use use)
    : use_(use),
      rows_(rows.detach()),
      bytes_(rows_.new_empty(rows.sizes(), at::kByte)),
      token_steps_(rows.size(0)),
      channel_steps_(std::move(channel_steps)) {
  const QuantKernels& kernels = GetQuantKernels();
  const Matrix floats = View(rows);
  const std::vector<float> factors = Reciprocals(channel_steps_);
  const float limit = IsRough(use) ? kRoughLimit : 127;
  ParallelRows(floats.rows, floats.columns, [&, bytes = View<uint8_t>(bytes_)](int64_t i) {
    token_steps_[i] = (kernels.peak(floats.Row(i), factors.data(), floats.columns) + kTiny) / limit;
    kernels.to_unsigned(floats.Row(i), 1 / token_steps_[i], factors.data(), floats.columns,
                        bytes.Row(i));
  });
}

at::Tensor ByteRows::Times(const ByteMatrix& matrix) const {
  TORCH_CHECK(matrix.row_steps().size() == channel_steps_.size() && matrix.use_ == use_);
  at::Tensor result = rows_.new_empty({rows_.size(0), matrix.bytes_.size(1)});
  ForEachTile(result.size(0), result.size(1), [&](const Tile& tile) {
    matrix.Multiply(View<uint8_t>(bytes_), token_steps_, tile, View(result), /*add=*/false);
  });
  return result;
}

void ByteRows::TransposedTimes(const at::Tensor& other, const at::Tensor& sum, bool add) const {
  std::vector<float> steps = token_steps_;
  const auto middle = steps.begin() + std::ssize(steps) / 2;
  std::ranges::nth_element(steps, middle);
  const float limit = kLargeToken * *middle;
  std::vector<int64_t> large;
  for (int64_t token = 0; token < std::ssize(steps); ++token) {
    if (token_steps_[token] > limit) large.push_back(token);
    steps[token] = token_steps_[token] > limit ? 0 : token_steps_[token];
  }
  const at::Tensor indices = at::tensor(large, at::kLong);
  const at::Tensor large_rows = rows_.index_select(0, indices);
  const at::Tensor large_others = other.detach().index_select(0, indices);

  const ByteMatrix matrix(other, std::move(steps), use_);
  ForEachTile(sum.size(0), sum.size(1), [&](const Tile& tile) {
    matrix.Multiply(View<uint8_t>(bytes_).Transposed(), channel_steps_, tile, View(sum), add);
    if (large.empty()) return;
    MultiplyInTask(View(large_rows).Columns(tile.row, tile.rows).Transposed(),
                   View(large_others).Columns(tile.column, tile.columns), tile.Of(View(sum)),
                   /*add=*/true);
  });
}

}  // namespace quarry
