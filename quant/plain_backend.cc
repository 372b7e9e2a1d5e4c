#include "quant/backend.h"
#include "quant/refinement.h"
#include "quant/rounding.h"
#include "quant/solve/round_matrix.h"

namespace quarry {
namespace {

// Lets a Tunable of the CPU serve any device.
class OnHost final : public Tunable {
 public:
  OnHost(std::unique_ptr<Tunable> own, at::Device device) : own_(std::move(own)), device_(device) {}

  QuantizedMatrix Encode() const override { return own_->Encode().To(device_); }

  void Dequantize(const at::Tensor& dequantized) const override {
    Fill(dequantized, [&](const at::Tensor& weights) { own_->Dequantize(weights); });
  }

  void Step(const at::Tensor& gradient, int64_t step, int64_t steps,
            const at::Tensor& dequantized) override {
    Fill(dequantized, [&](const at::Tensor& weights) {
      own_->Step(gradient.cpu().to(at::kFloat), step, steps, weights);
    });
  }

  std::map<std::string, at::Tensor> State() const override { return own_->State(); }

 private:
  static void Fill(const at::Tensor& result, const std::function<void(const at::Tensor&)>& fill) {
    const at::Tensor weights =
        result.new_empty(result.sizes(), at::device(at::kCPU).dtype(at::kFloat));
    fill(weights);
    result.copy_(weights);
  }

  std::unique_ptr<Tunable> own_;
  at::Device device_;
};

}  // namespace

std::unique_ptr<Tunable> Backend::MakeRounding(const at::Tensor& weight, const Grid& grid) const {
  return std::make_unique<OnHost>(std::make_unique<Rounding>(weight.cpu(), grid), ops_.device());
}

std::unique_ptr<Tunable> Backend::MakeRefinement(const QuantizedMatrix& start) const {
  return std::make_unique<OnHost>(std::make_unique<Refinement>(start.To(at::kCPU)), ops_.device());
}

std::unique_ptr<TunedLinear> Backend::MakeLinear(const LinearShape& shape) const {
  return std::make_unique<TunedLinear>(shape, ops_.options(ops_.activation_type()));
}

at::Tensor Backend::TakeError(const at::Tensor& output, const at::Tensor& target,
                              bool relative) const {
  const at::Tensor wanted = target.to(at::kFloat);
  const at::Tensor error = output.detach().to(at::kFloat).sub(wanted);
  const at::Tensor weighted =
      relative ? error.div(wanted.square().sum(1, /*keepdim=*/true).add(kLeastSquares))
                     .mul(target.size(1))
               : error;
  target.copy_(weighted);
  return weighted.mul(error).sum(at::kDouble);
}

void Backend::AddToHessian(const at::Tensor& x, const at::Tensor& hessian) const {
  // Bands spare most of what lies above the diagonal.
  constexpr int64_t kBand = 2048;
  for (int64_t first = 0; first < x.size(1); first += kBand) {
    const int64_t end = first + kBand;
    AddProducts(x.slice(1, first, end), x.slice(1, 0, end), x.size(0),
                hessian.slice(0, first, end).slice(1, 0, end));
  }
}

void Backend::AddProducts(const at::Tensor& a, const at::Tensor& b, int64_t /*tokens*/,
                          const at::Tensor& sum) const {
  sum.addmm_(a.t(), b);
}

QuantizedMatrix Backend::RoundOnFixedGrids(const at::Tensor& weight, const Grid& grid,
                                           const Factor& factor) const {
  return quarry::RoundOnFixedGrids(weight.cpu(), grid, factor.OnHost()).To(ops_.device());
}

QuantizedMatrix Backend::RoundOnSearchedGrids(const at::Tensor& weight, const at::Tensor& source,
                                              const Grid& grid, const Factor& factor) const {
  return quarry::RoundOnSearchedGrids(weight.cpu(), source.cpu(), grid, factor.OnHost())
      .To(ops_.device());
}

}  // namespace quarry
