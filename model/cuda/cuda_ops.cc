#include "model/cuda/cuda_ops.h"

#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>

#include "model/autograd.h"
#include "model/cpu/parallel.h"

namespace quarry {
namespace {

using cuda::kPack;
using cuda::Rows;

uint16_t* Bits(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<uint16_t*>(tensor.data_ptr()) : nullptr;
}

// From `kernel(x, dy, y)`, as model/cuda/kernels.h has them. The result has `width` columns.
template <typename Kernel>
at::Tensor Fused(const at::Tensor& x, int64_t width, const Kernel& kernel) {
  const at::Tensor y = x.new_empty({x.size(0), width});
  kernel(RowsOf(x), Rows(), RowsOf(y));
  return Differentiable(x, y, [x, kernel](const at::Tensor& dy) {
    at::Tensor dx = x.new_empty(x.sizes());
    kernel(RowsOf(x), RowsOf(dy), RowsOf(dx));
    return dx;
  });
}

class Cuda final : public Ops {
 public:
  Cuda(at::Device device, const cuda::Card& card)
      : Ops(device, at::kBFloat16, /*on_device=*/true), card_(card) {}

  const Ops& exact() const override { return PlainOps(device()); }

  at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const override {
    return x.mm(weight.to(at::kBFloat16).t());
  }

  at::Tensor GroupedLinear(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                           at::IntArrayRef rows) const override {
    at::Tensor y = x.new_empty({x.size(0), weights.front().size(0)});
    const auto inputs = x.split(rows);
    auto outputs = y.split(rows);
    for (size_t i = 0; i < weights.size(); ++i)
      at::mm_out(outputs[i], inputs[i], weights[i].to(at::kBFloat16).t());
    return y;
  }

  at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const override {
    if (!IsPacked(x)) return Plainly(&Ops::Norm, x, weight, epsilon);
    return Fused(x, x.size(1), [=](const Rows& in, const Rows& dy, const Rows& out) {
      cuda::Norm(in, weight.const_data_ptr<float>(), epsilon, dy, out);
    });
  }

  at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                    const Rotation& rotation) const override {
    const auto pairs = static_cast<int>(rotation.cos.size(1));
    if (!IsPacked(qkv) || heads.width % kPack != 0 || pairs % kPack != 0) {
      return Plainly(&Ops::Rotate, qkv, heads, rotation);
    }
    return Fused(qkv, qkv.size(1), [=](const Rows& in, const Rows& dy, const Rows& out) {
      const float* norm = rotation.norm.defined() ? rotation.norm.const_data_ptr<float>() : nullptr;
      cuda::Rotate(in,
                   {heads.tokens, static_cast<int>(heads.queries + heads.keys),
                    static_cast<int>(heads.width), pairs, rotation.cos.const_data_ptr<float>(),
                    rotation.sin.const_data_ptr<float>(), norm, rotation.epsilon},
                   dy, out);
    });
  }

  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const override {
    constexpr int64_t kWidest = 256;
    if (heads.width % kPack != 0 || heads.width > kWidest) return Plainly(&Ops::Attend, qkv, heads);
    const auto parts = qkv.view({-1, heads.tokens, heads.queries + 2 * heads.keys, heads.width})
                           .split({heads.queries, heads.keys, heads.keys}, 2);
    std::optional<int64_t> before;
    if (heads.window > 0 && heads.window < heads.tokens) before = heads.window - 1;
    const at::Tensor attended = std::get<0>(at::_flash_attention_forward(
        parts[0], parts[1], parts[2], {}, {}, heads.tokens, heads.tokens, /*dropout_p=*/0,
        /*is_causal=*/true, /*return_debug_mask=*/false, std::optional<double>(), before,
        before ? std::optional<int64_t>(0) : std::nullopt));
    return attended.reshape({qkv.size(0), -1});
  }

  at::Tensor Glu(const at::Tensor& x, Activation activation) const override {
    if (!IsPacked(x) || x.size(1) / 2 % kPack != 0) return Plainly(&Ops::Glu, x, activation);
    return Fused(x, x.size(1) / 2, [=](const Rows& in, const Rows& dy, const Rows& out) {
      cuda::Glu(in, activation, dy, out);
    });
  }

  at::Tensor Convolve(const at::Tensor& x, const at::Tensor& taps, int64_t tokens) const override {
    if (!IsPacked(x) || taps.size(0) != cuda::kTaps)
      return Plainly(&Ops::Convolve, x, taps, tokens);
    return Fused(x, x.size(1), [=](const Rows& in, const Rows& dy, const Rows& out) {
      cuda::Convolve(in, taps.const_data_ptr<float>(), tokens, dy, out);
    });
  }

  at::Tensor DeltaRule(const at::Tensor& x, const Delta& delta) const override {
    using cuda::kChunk;
    using cuda::kDeltaWidth;
    const DeltaShape& shape = delta.shape;
    const bool backward = x.requires_grad() && at::GradMode::is_enabled();
    if (!IsPacked(x) || shape.key_width != kDeltaWidth || shape.value_width != kDeltaWidth ||
        delta.states.defined() || cuda::DeltaSharedBytes(backward) > card_.shared_bytes) {
      return Plainly(&Ops::DeltaRule, x, delta);
    }
    const int64_t chunks =
        x.size(0) / delta.tokens * shape.value_heads * CeilDiv(delta.tokens, kChunk);
    const at::Tensor states =
        backward ? x.new_empty({chunks, kDeltaWidth, kDeltaWidth}) : at::Tensor();
    const at::Tensor inverses = backward ? x.new_empty({chunks, kChunk, kChunk}) : at::Tensor();
    return Fused(x, shape.values(), [=](const Rows& in, const Rows& dy, const Rows& out) {
      const cuda::DeltaPass pass{in,
                                 static_cast<int>(delta.tokens),
                                 static_cast<int>(delta.shape.key_heads),
                                 static_cast<int>(delta.shape.value_heads),
                                 delta.rates.const_data_ptr<float>(),
                                 delta.biases.const_data_ptr<float>(),
                                 Bits(states),
                                 Bits(inverses)};
      if (dy.data == nullptr) return cuda::DeltaRule(pass, out);
      cuda::DeltaGradient(pass, dy, RowsOf(states.new_empty({dy.rows, 2 * dy.width})), out);
    });
  }

 private:
  template <typename Operation, typename... Others>
  at::Tensor Plainly(Operation operation, const at::Tensor& x, const Others&... others) const {
    return (exact().*operation)(x.to(at::kFloat), others...).to(at::kBFloat16);
  }

  cuda::Card card_;
};

}  // namespace

std::unique_ptr<Ops> MakeCudaOps(at::Device device, const cuda::Card& card) {
  return std::make_unique<Cuda>(device, card);
}

bool IsPacked(const at::Tensor& matrix) {
  return matrix.stride(1) == 1 &&
         (matrix.size(1) | matrix.stride(0) | matrix.storage_offset()) % kPack == 0;
}

Rows RowsOf(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  TORCH_CHECK(matrix.scalar_type() == at::kBFloat16 && IsPacked(matrix));
  return {Bits(matrix), matrix.size(0), matrix.size(1), matrix.stride(0)};
}

}  // namespace quarry
