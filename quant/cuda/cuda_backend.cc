#include "quant/cuda/cuda_backend.h"

#include <ATen/ops/mm.h>

#include "model/cuda/cuda_ops.h"
#include "quant/cuda/fp8_linear.h"
#include "quant/cuda/kernels.h"
#include "quant/cuda/round_columns.h"
#include "quant/refinement.h"
#include "quant/rounding.h"
#include "quant/solve/round_matrix.h"

namespace quarry {
namespace {

// The first generations with bf16 products, and with FP8 ones.
constexpr int kAmpere = 80;
constexpr int kAda = 89;

bool HasPackedGroups(const at::Tensor& matrix, const Grid& grid) {
  return (matrix.size(1) | grid.group_size) % cuda::kPack == 0;
}

class CudaRounding final : public Rounding {
 public:
  using Rounding::Rounding;

  QuantizedMatrix Encode() const override {
    QuantizedMatrix matrix = EmptyMatrix(weight_, grid_);
    cuda::Encode(View(), matrix.codes.data_ptr<uint8_t>(), matrix.scales.data_ptr<float>(),
                 matrix.zeros.data_ptr<uint8_t>());
    return matrix;
  }

  void Dequantize(const at::Tensor& dequantized) const override {
    cuda::SignStep(View(), nullptr, 0, RowsOf(dequantized).data);
  }

 private:
  void Move(const at::Tensor& gradient, float rate, const at::Tensor& dequantized) override {
    cuda::SignStep(View(), RowsOf(gradient).data, rate, RowsOf(dequantized).data);
  }

  cuda::RoundingMatrix View() const {
    const bool narrow = weight_.scalar_type() == at::kBFloat16;
    return {{grid_, weight_.size(0), weight_.size(1)},
            narrow ? nullptr : weight_.const_data_ptr<float>(),
            narrow ? RowsOf(weight_).data : nullptr,
            offsets_.data_ptr<float>(),
            static_cast<GroupRange*>(ranges_.data_ptr())};
  }
};

class CudaRefinement final : public Refinement {
 public:
  using Refinement::Refinement;

 private:
  void Move(const at::Tensor& gradient, const RefinementRates& rates,
            const at::Tensor& dequantized) override {
    cuda::RefineStep({{grid_, levels_.size(0), inputs_},
                      levels_.data_ptr<float>(),
                      level_squares_.data_ptr<float>(),
                      scales_.data_ptr<float>(),
                      scale_squares_.data_ptr<float>(),
                      lowest_.const_data_ptr<float>(),
                      highest_.const_data_ptr<float>()},
                     RowsOf(gradient).data, rates, RowsOf(dequantized).data);
  }
};

class Cuda final : public Backend {
 public:
  Cuda(std::unique_ptr<Ops> ops, const cuda::Card& card)
      : Backend(*ops, at::kBFloat16), own_ops_(std::move(ops)), card_(card) {}

  std::unique_ptr<Tunable> MakeRounding(const at::Tensor& weight, const Grid& grid) const override {
    if (!HasPackedGroups(weight, grid)) return Backend::MakeRounding(weight, grid);
    return std::make_unique<CudaRounding>(weight, grid);
  }

  std::unique_ptr<Tunable> MakeRefinement(const QuantizedMatrix& start) const override {
    if (!HasPackedGroups(start.codes, start.grid)) return Backend::MakeRefinement(start);
    return std::make_unique<CudaRefinement>(start);
  }

  std::unique_ptr<TunedLinear> MakeLinear(const LinearShape& shape) const override {
    if (card_.generation < kAda || !Fp8Linear::Suits(shape)) return Backend::MakeLinear(shape);
    return std::make_unique<Fp8Linear>(shape, ops().device());
  }

  at::Tensor TakeError(const at::Tensor& output, const at::Tensor& target,
                       bool relative) const override {
    if (!IsPacked(target)) return Backend::TakeError(output, target, relative);
    const at::Tensor squares = target.new_empty({target.size(0)}, at::kFloat);
    cuda::TakeError(RowsOf(output), RowsOf(target), relative, kLeastSquares,
                    squares.data_ptr<float>());
    return squares.sum(at::kDouble);
  }

  // Products of bf16 are exact in fp32.
  void AddProducts(const at::Tensor& a, const at::Tensor& b, int64_t /*tokens*/,
                   const at::Tensor& sum) const override {
    sum.add_(at::mm(a.t(), b, at::kFloat));
  }

  QuantizedMatrix RoundOnFixedGrids(const at::Tensor& weight, const Grid& grid,
                                    const Factor& factor) const override {
    return RoundColumns(weight, weight, grid, factor, FewCandidates(grid), /*searched=*/false);
  }

  QuantizedMatrix RoundOnSearchedGrids(const at::Tensor& weight, const at::Tensor& source,
                                       const Grid& grid, const Factor& factor) const override {
    if (SearchedGroup(grid) > cuda::kLongestRun)
      return Backend::RoundOnSearchedGrids(weight, source, grid, factor);
    return RoundColumns(weight, source, grid, factor, AllCandidates(grid), SearchedGroup(grid) > 0);
  }

 private:
  std::unique_ptr<Ops> own_ops_;
  cuda::Card card_;
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(at::Device device) {
  const cuda::Card card = cuda::UseCard(device.index());
  if (card.generation < kAmpere) return nullptr;
  return std::make_unique<Cuda>(MakeCudaOps(device, card), card);
}

}  // namespace quarry
