#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "model/architecture.h"

namespace quarry {

// A row of `qkv` holds the query heads, then the key heads, then the value heads.
struct Heads {
  int64_t queries;
  int64_t keys;
  int64_t width;
  // Rows in each sample.
  int64_t tokens;
  // A token sees this many, counting itself. Zero: all.
  int64_t window = 0;

  int64_t FirstSeen(int64_t position) const {
    return window == 0 ? 0 : std::max<int64_t>(0, position + 1 - window);
  }
};

struct Rotation {
  // [tokens, pairs]. A head's channels beyond twice the pairs do not turn.
  at::Tensor cos;
  at::Tensor sin;
  // [query and key heads, head width], if the heads are normalized before they are turned.
  at::Tensor norm;
  float epsilon = 0;
};

// A row of a delta rule's input holds the query heads, the key heads and the value heads, then for
// each value head a logit of its strength, and then for each a number x. The head's state decays
// by exp(-rate * softplus(x + bias)) before the token writes to it.
struct Delta {
  DeltaShape shape;
  // Rows in each sample.
  int64_t tokens;
  // [value heads].
  at::Tensor rates;
  at::Tensor biases;
  // If defined, [samples, value heads, key width, value width]: the states to begin with instead of
  // zeros, which are brought up to date.
  at::Tensor states;
};

inline constexpr int64_t kDeltaChunk = 64;

// The operations that blocks are made of. Activations are contiguous matrices with one row for
// each token, in the activation type and on the device of their Ops, and autograd can differentiate
// each operation by its first argument.
class Ops {
 public:
  Ops(at::Device device, at::ScalarType activation_type, bool on_device)
      : device_(device), activation_type_(activation_type), on_device_(on_device) {}
  virtual ~Ops() = default;

  at::Device device() const { return device_; }
  at::ScalarType activation_type() const { return activation_type_; }
  // Whether work is sliced and held as for an accelerator, which it is for all but CpuOps.
  bool on_device() const { return on_device_; }
  // Those of the same device that compute in fp32.
  virtual const Ops& exact() const { return *this; }

  at::TensorOptions options(at::ScalarType type = at::kFloat) const {
    return at::TensorOptions(device_).dtype(type);
  }
  // From [samples, tokens, width], in any float type and on any device.
  at::Tensor Activations(const at::Tensor& x) const {
    return x.to(device_).to(activation_type_).flatten(0, 1).contiguous();
  }

  // x * weightᵀ, in the weight's precision.
  virtual at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const = 0;
  // Each weight on its own number of rows, in turn. Has no gradient.
  virtual at::Tensor GroupedLinear(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                   at::IntArrayRef rows) const = 0;
  virtual at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const = 0;
  // RoPE on the queries and keys; the values pass through.
  virtual at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                            const Rotation& rotation) const = 0;
  // Causal attention within each sample.
  virtual at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const = 0;
  // activation(first half) * second half.
  virtual at::Tensor Glu(const at::Tensor& x, Activation activation) const = 0;
  // silu of a causal convolution of each column within each sample. `taps` is [tokens seen,
  // columns], and `x` may be some columns of a wider matrix.
  virtual at::Tensor Convolve(const at::Tensor& x, const at::Tensor& taps,
                              int64_t tokens) const = 0;
  // The gated delta rule within each sample. Gives the value heads' outputs.
  virtual at::Tensor DeltaRule(const at::Tensor& x, const Delta& delta) const = 0;

 private:
  at::Device device_;
  at::ScalarType activation_type_;
  bool on_device_;
};

// In plain ATen and fp32: runs on any device, and is the oracle for the others.
const Ops& PlainOps(at::Device device = at::kCPU);

// Fused SIMD kernels, with results that do not depend on the number of threads.
const Ops& CpuOps();

}  // namespace quarry
