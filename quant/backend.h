#pragma once

#include <memory>
#include <string>

#include "model/ops.h"
#include "quant/solve/factor.h"
#include "quant/tunable.h"
#include "quant/tuned_linear.h"

namespace quarry {

// What the methods need of a device. This class runs on any: its products are plain ATen, and its
// rounding is the CPU's, on copies. Others replace what they can do faster. Tensors lie on the
// device, and activations are as `ops()` has them.
class Backend {
 public:
  Backend(const Ops& ops, at::ScalarType product_type) : ops_(ops), product_type_(product_type) {}
  virtual ~Backend() = default;

  const Ops& ops() const { return ops_; }
  // The fastest that is at least as exact as bf16.
  at::ScalarType product_type() const { return product_type_; }

  // See quant/rounding.h and quant/refinement.h.
  virtual std::unique_ptr<Tunable> MakeRounding(const at::Tensor& weight, const Grid& grid) const;
  virtual std::unique_ptr<Tunable> MakeRefinement(const QuantizedMatrix& start) const;
  virtual std::unique_ptr<TunedLinear> MakeLinear(const LinearShape& shape) const;

  // The summed squared error, as one double. Replaces the target by the output's gradient, but for
  // a constant factor. If `relative`, each row counts against its target's mean square.
  virtual at::Tensor TakeError(const at::Tensor& output, const at::Tensor& target,
                               bool relative) const;

  // Added to a target's summed squares.
  static constexpr float kLeastSquares = 1e-6F;

  // Into fp32: hessian += xᵀ * x, at least on and below the diagonal.
  virtual void AddToHessian(const at::Tensor& x, const at::Tensor& hessian) const;
  // sum += aᵀ * b, which on the CPU is right only to a few percent. Samples have `tokens` rows.
  virtual void AddProducts(const at::Tensor& a, const at::Tensor& b, int64_t tokens,
                           const at::Tensor& sum) const;

  // See quant/solve/round_matrix.h.
  virtual QuantizedMatrix RoundOnFixedGrids(const at::Tensor& weight, const Grid& grid,
                                            const Factor& factor) const;
  virtual QuantizedMatrix RoundOnSearchedGrids(const at::Tensor& weight, const at::Tensor& source,
                                               const Grid& grid, const Factor& factor) const;

 private:
  const Ops& ops_;
  at::ScalarType product_type_;
};

// The reference for all others.
const Backend& CpuBackend();

// "cpu", a libtorch device such as "cuda:0" or "xpu:1", or "plain" for the class above on the CPU.
// One that this build or machine lacks is an InputError. A process opens one device, and uses it
// from the thread that opened it.
std::unique_ptr<Backend> OpenBackend(const std::string& name);

}  // namespace quarry
