#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace quarry {

// A row of `qkv` holds the query heads, then the key heads, then the value heads.
struct Heads {
  int64_t queries;
  int64_t keys;
  int64_t width;
  // Rows in each sample.
  int64_t tokens;
};

struct Rotation {
  // [tokens, head width / 2].
  at::Tensor cos;
  at::Tensor sin;
  // [query and key heads, head width], if the heads are normalized before they are turned.
  at::Tensor norm;
  float epsilon = 0;
};

// The operations that blocks are made of. Activations are contiguous fp32 matrices with one row for
// each token, and autograd can differentiate each operation by its first argument.
class Ops {
 public:
  virtual ~Ops() = default;

  // x * weightᵀ, in the weight's precision.
  virtual at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const = 0;
  virtual at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const = 0;
  // RoPE on the queries and keys; the values pass through.
  virtual at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                            const Rotation& rotation) const = 0;
  // Causal attention within each sample.
  virtual at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const = 0;
  // silu(first half) * second half.
  virtual at::Tensor SwiGlu(const at::Tensor& x) const = 0;
};

// In plain ATen: runs on any device, and is the oracle for the others.
const Ops& PlainOps();

// Fused SIMD kernels, with results that do not depend on the number of threads.
const Ops& CpuOps();

}  // namespace quarry
