#include "quant/rounding.h"

#include "model/cpu/matmul.h"
#include "model/cpu/narrow.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/kernels.h"

namespace quarry {

template <typename Visit>
void Rounding::ForEachRow(const Visit& visit) const {
  const QuantKernels& kernels = GetQuantKernels();
  const Matrix offsets = View(offsets_);
  auto* ranges = static_cast<GroupRange*>(ranges_.data_ptr());
  const int64_t groups = ranges_.size(1);
  const int64_t size = offsets.columns;
  const bool narrow = weight_.scalar_type() == at::kBFloat16;
  ParallelRows(offsets.rows, size, [&, all = weight_.const_data_ptr()](int64_t i) {
    thread_local std::vector<float> widened;
    if (narrow) {
      widened.resize(size);
      Widen(Narrow::kBfloat, static_cast<const uint16_t*>(all) + i * size, widened);
    }
    const float* weights = narrow ? widened.data() : static_cast<const float*>(all) + i * size;
    visit(kernels, i, RoundingRow{grid_, size, weights, offsets.Row(i), ranges + i * groups});
  });
}

Rounding::Rounding(const at::Tensor& weight, const Grid& grid)
    : grid_(grid),
      weight_(weight.scalar_type() == at::kBFloat16 ? weight : weight.to(at::kFloat)),
      offsets_(weight.new_zeros(weight.sizes(), at::kFloat)),
      ranges_(offsets_.new_empty({weight.size(0), grid.Groups(weight.size(1)), 4})) {
  if (weight.is_cpu()) {
    ForEachRow([](auto& kernels, int64_t, const RoundingRow& row) { kernels.measure(row); });
    return;
  }
  const auto [low, high] = InGroups(weight_, grid.group_size).aminmax(2);
  ranges_.fill_(1);
  ranges_.select(2, 0).copy_(low.clamp_max(0));
  ranges_.select(2, 1).copy_(high.clamp_min(0));
}

QuantizedMatrix Rounding::Encode() const {
  QuantizedMatrix matrix = EmptyMatrix(weight_, grid_);
  ForEachRow(
      [codes = View<uint8_t>(matrix.codes), scales = View(matrix.scales),
       zeros = View<uint8_t>(matrix.zeros)](auto& kernels, int64_t i, const RoundingRow& row) {
        kernels.encode(row, codes.Row(i), scales.Row(i), zeros.Row(i));
      });
  return matrix;
}

void Rounding::Dequantize(const at::Tensor& dequantized) const {
  ForEachRow([out = View(dequantized)](auto& kernels, int64_t i, const RoundingRow& row) {
    kernels.dequantize(row, out.Row(i));
  });
}

std::map<std::string, at::Tensor> Rounding::State() const {
  return {{"offsets", offsets_}, {"ranges", ranges_}};
}

void Rounding::Step(const at::Tensor& gradient, int64_t step, int64_t steps,
                    const at::Tensor& dequantized) {
  // AutoRound's rates.
  const double first = (grid_.bits <= 3 && steps >= 1000 ? 2.0 : 1.0) / static_cast<double>(steps);
  Move(gradient, static_cast<float>(first * static_cast<double>(steps - step) / steps),
       dequantized);
}

void Rounding::Move(const at::Tensor& gradient, float rate, const at::Tensor& dequantized) {
  ForEachRow([rate, slopes = View(gradient), out = View(dequantized)](auto& kernels, int64_t i,
                                                                      const RoundingRow& row) {
    kernels.sign_step(row, slopes.Row(i), rate, out.Row(i));
  });
}

}  // namespace quarry
