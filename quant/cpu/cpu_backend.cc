#include "quant/cpu/cpu_backend.h"

#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "model/cpu/kernels.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/byte_linear.h"
#include "quant/refinement.h"
#include "quant/rounding.h"

namespace quarry {
namespace {

class Cpu final : public Backend {
 public:
  Cpu() : Backend(CpuOps(), FastProductType()) {}

  std::unique_ptr<Tunable> MakeRounding(const at::Tensor& weight, const Grid& grid) const override {
    return std::make_unique<Rounding>(weight, grid);
  }

  std::unique_ptr<Tunable> MakeRefinement(const QuantizedMatrix& start) const override {
    return std::make_unique<Refinement>(start);
  }

  std::unique_ptr<TunedLinear> MakeLinear(const LinearShape& shape) const override {
    return std::make_unique<ByteLinear>(shape);
  }

  at::Tensor TakeError(const at::Tensor& output, const at::Tensor& target,
                       bool relative) const override {
    const RowKernels& kernels = GetRowKernels();
    std::vector<double> squares(target.size(0));
    ParallelRows(
        target.size(0), target.size(1), [&, y = View(output), e = View(target)](int64_t i) {
          float* row = e.Row(i);
          const float weight =
              relative ? e.columns / (kernels.dot(row, row, e.columns) + kLeastSquares) : 1;
          squares[i] = weight * kernels.subtract(y.Row(i), row, e.columns, row);
          if (relative) kernels.multiply(row, weight, e.columns, row);
        });
    return at::scalar_tensor(std::accumulate(squares.begin(), squares.end(), 0.0), at::kDouble);
  }

  // In fp32: a few tokens would set the range of bytes, by their squares.
  void AddToHessian(const at::Tensor& x, const at::Tensor& hessian) const override {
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

  void AddProducts(const at::Tensor& a, const at::Tensor& b, int64_t tokens,
                   const at::Tensor& sum) const override {
    ByteRows(a, ChannelSteps(a, tokens)).TransposedTimes(b, sum, /*add=*/true);
  }
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<Cpu>(); }

}  // namespace quarry
