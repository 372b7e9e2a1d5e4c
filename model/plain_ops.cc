#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include "model/ops.h"

namespace quarry {
namespace {

class Plain final : public Ops {
 public:
  at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const override {
    return x.to(weight.scalar_type()).mm(weight.t()).to(at::kFloat);
  }

  at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const override {
    return x.mul(x.square().mean(-1, /*keepdim=*/true).add(epsilon).rsqrt()).mul(weight);
  }

  at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                    const Rotation& rotation) const override {
    const auto parts = Split(qkv, heads).split({heads.queries + heads.keys, heads.keys}, 2);
    const at::Tensor turned =
        rotation.norm.defined() ? Norm(parts[0], rotation.norm, rotation.epsilon) : parts[0];
    const auto halves = turned.chunk(2, -1);
    const at::Tensor cos = rotation.cos.unsqueeze(1);
    const at::Tensor sin = rotation.sin.unsqueeze(1);
    const at::Tensor rotated = at::cat(
        {halves[0].mul(cos).sub(halves[1].mul(sin)), halves[1].mul(cos).add(halves[0].mul(sin))},
        -1);
    return at::cat({rotated, parts[1]}, 2).view_as(qkv);
  }

  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const override {
    const auto parts =
        Split(qkv, heads).transpose(1, 2).split({heads.queries, heads.keys, heads.keys}, 1);
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true,
                                            {}, /*enable_gqa=*/true)
        .transpose(1, 2)
        .reshape({qkv.size(0), -1});
  }

  at::Tensor SwiGlu(const at::Tensor& x) const override {
    const auto halves = x.chunk(2, -1);
    return at::silu(halves[0]).mul(halves[1]);
  }

 private:
  // [samples, tokens, heads, width].
  static at::Tensor Split(const at::Tensor& qkv, const Heads& heads) {
    return qkv.view({-1, heads.tokens, heads.queries + 2 * heads.keys, heads.width});
  }
};

}  // namespace

const Ops& PlainOps() {
  static const Plain kOps;
  return kOps;
}

}  // namespace quarry
