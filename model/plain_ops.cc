#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <cmath>
#include <mutex>
#include <unordered_map>

#include "model/ops.h"

namespace quarry {
namespace {

class Plain final : public Ops {
 public:
  explicit Plain(at::Device device) : Ops(device, at::kFloat, /*on_device=*/true) {}

  at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const override {
    return x.to(weight.scalar_type()).mm(weight.t()).to(at::kFloat);
  }

  at::Tensor GroupedLinear(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                           at::IntArrayRef rows) const override {
    std::vector<at::Tensor> parts = x.split(rows);
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = Linear(parts[i], weights[i]);
    return at::cat(parts);
  }

  at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const override {
    return x.mul(x.square().mean(-1, /*keepdim=*/true).add(epsilon).rsqrt()).mul(weight);
  }

  at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                    const Rotation& rotation) const override {
    const auto parts = Split(qkv, heads).split({heads.queries + heads.keys, heads.keys}, 2);
    const at::Tensor turned =
        rotation.norm.defined() ? Norm(parts[0], rotation.norm, rotation.epsilon) : parts[0];
    const int64_t pairs = rotation.cos.size(1);
    const auto halves = turned.split({pairs, pairs, heads.width - 2 * pairs}, -1);
    const at::Tensor cos = rotation.cos.unsqueeze(1);
    const at::Tensor sin = rotation.sin.unsqueeze(1);
    const at::Tensor rotated = at::cat({halves[0].mul(cos).sub(halves[1].mul(sin)),
                                        halves[1].mul(cos).add(halves[0].mul(sin)), halves[2]},
                                       -1);
    return at::cat({rotated, parts[1]}, 2).view_as(qkv);
  }

  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const override {
    const auto parts =
        Split(qkv, heads).transpose(1, 2).split({heads.queries, heads.keys, heads.keys}, 1);
    std::optional<at::Tensor> seen;
    if (heads.window > 0) {
      seen = qkv.new_ones({heads.tokens, heads.tokens}, at::kBool).tril().triu(1 - heads.window);
    }
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], seen, 0,
                                            /*is_causal=*/!seen, {}, /*enable_gqa=*/true)
        .transpose(1, 2)
        .reshape({qkv.size(0), -1});
  }

  at::Tensor Glu(const at::Tensor& x, Activation activation) const override {
    const auto halves = x.chunk(2, -1);
    if (activation == Activation::kSigmoid) return halves[0].sigmoid().mul(halves[1]);
    if (activation == Activation::kGelu) return at::gelu(halves[0], "tanh").mul(halves[1]);
    return at::silu(halves[0]).mul(halves[1]);
  }

  at::Tensor Convolve(const at::Tensor& x, const at::Tensor& taps, int64_t tokens) const override {
    const at::Tensor padded =
        at::constant_pad_nd(x.unflatten(0, {-1, tokens}), {0, 0, taps.size(0) - 1, 0});
    return at::silu(padded.unfold(1, taps.size(0), 1).mul(taps.t()).sum(-1)).flatten(0, 1);
  }

  // model/cpu/delta.cc has the formulas.
  at::Tensor DeltaRule(const at::Tensor& x, const Delta& delta) const override {
    const DeltaShape& shape = delta.shape;
    const int64_t heads = shape.value_heads;
    const auto parts = x.unflatten(0, {-1, delta.tokens})
                           .split({shape.keys(), shape.keys(), shape.values(), heads, heads}, 2);
    // Chunks of [samples, value heads, tokens, width].
    const auto cut = [&](const at::Tensor& all, int64_t own_heads) {
      return all.unflatten(2, {own_heads, -1})
          .repeat_interleave(heads / own_heads, 2)
          .transpose(1, 2)
          .split(kDeltaChunk, 2);
    };
    const auto unit = [](const at::Tensor& v) {
      return v.mul(v.square().sum(-1, /*keepdim=*/true).add(kDeltaEpsilon).rsqrt());
    };
    const auto queries = cut(parts[0], shape.key_heads);
    const auto keys = cut(parts[1], shape.key_heads);
    const auto values = cut(parts[2], heads);
    const auto strengths = cut(parts[3].sigmoid(), heads);
    const auto log_decays =
        cut(at::softplus(parts[4].add(delta.biases)).mul(delta.rates).neg(), heads);

    at::Tensor state =
        delta.states.defined()
            ? delta.states
            : x.new_zeros({parts[0].size(0), heads, shape.key_width, shape.value_width});
    std::vector<at::Tensor> outputs;
    for (size_t i = 0; i < keys.size(); ++i) {
      const at::Tensor q = unit(queries[i]).div(std::sqrt(static_cast<double>(shape.key_width)));
      const at::Tensor k = unit(keys[i]);
      // Not every device's cumsum repeats exactly.
      const at::Tensor sums =
          log_decays[i].mT().expand({-1, -1, k.size(2), -1}).tril().sum(-1, /*keepdim=*/true);
      const at::Tensor last = sums.slice(2, -1);
      const at::Tensor decays = sums.sub(sums.mT()).tril().exp().tril();
      const at::Tensor lacks = values[i].sub(k.matmul(state).mul(sums.exp()));
      const at::Tensor writes = at::linalg_solve_triangular(
          k.matmul(k.mT()).mul(decays).mul(strengths[i]), lacks.mul(strengths[i]),
          /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
      outputs.push_back(
          q.matmul(state).mul(sums.exp()).add(q.matmul(k.mT()).mul(decays).matmul(writes)));
      state = state.mul(last.exp()).add(k.mT().matmul(writes.mul(last.sub(sums).exp())));
    }
    if (delta.states.defined()) delta.states.copy_(state);
    return at::cat(outputs, 2).transpose(1, 2).reshape({x.size(0), -1});
  }

 private:
  // [samples, tokens, heads, width].
  static at::Tensor Split(const at::Tensor& qkv, const Heads& heads) {
    return qkv.view({-1, heads.tokens, heads.queries + 2 * heads.keys, heads.width});
  }
};

}  // namespace

const Ops& PlainOps(at::Device device) {
  static std::mutex mutex;
  static std::unordered_map<at::Device, Plain> all;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(device, device).first->second;
}

}  // namespace quarry
