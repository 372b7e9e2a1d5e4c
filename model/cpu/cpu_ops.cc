#include <algorithm>

#include "model/autograd.h"
#include "model/cpu/attention.h"
#include "model/cpu/delta.h"
#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/ops.h"

namespace quarry {
namespace {

// A new matrix of `width` columns, filled by `fill(kernels, row, x's row, the new row)`.
template <typename Fill>
at::Tensor MapRows(const at::Tensor& x, int64_t width, const Fill& fill) {
  at::Tensor y = x.new_empty({x.size(0), width});
  const RowKernels& kernels = GetRowKernels();
  ParallelRows(x.size(0), x.size(1), [&, from = View(x), to = View(y)](int64_t row) {
    fill(kernels, row, from.Row(row), to.Row(row));
  });
  return y;
}

// RoPE, or with `gradient` its gradient.
at::Tensor Turn(const at::Tensor& qkv, const Heads& heads, const Rotation& rotation,
                const at::Tensor& gradient) {
  const bool backward = gradient.defined();
  const Matrix source = View(backward ? gradient : qkv);
  const Matrix cos = View(rotation.cos);
  const Matrix sin = View(rotation.sin);
  const float* norm = rotation.norm.defined() ? rotation.norm.data_ptr<float>() : nullptr;
  const int64_t width = heads.width;
  const int64_t pairs = cos.columns;
  const int64_t turned = (heads.queries + heads.keys) * width;
  return MapRows(qkv, qkv.size(1), [&](const RowKernels& k, int64_t row, const float* x, float* y) {
    const int64_t position = row % heads.tokens;
    for (int64_t at = 0; at < turned; at += width) {
      const float* from = source.Row(row) + at;
      if (norm != nullptr && !backward) {
        k.norm(from, norm + at, rotation.epsilon, width, y + at);
        from = y + at;
      }
      k.rotate(from, cos.Row(position), sin.Row(position), backward ? -1 : 1, pairs, y + at);
      if (from != y + at) std::copy(from + 2 * pairs, from + width, y + at + 2 * pairs);
      if (norm != nullptr && backward) {
        k.norm_gradient(x + at, norm + at, rotation.epsilon, y + at, width, y + at);
      }
    }
    std::copy_n(source.Row(row) + turned, heads.keys * width, y + turned);
  });
}

// A convolution's row before its activation, from the row `x` of a matrix and those before it.
void WeighEarlier(const RowKernels& kernels, const float* x, int64_t stride, int64_t position,
                  const Matrix& taps, float* y) {
  const int64_t count = std::min(taps.rows, position + 1);
  kernels.convolve(x - (count - 1) * stride, stride, taps.Row(taps.rows - count), count,
                   taps.columns, y);
}

at::Tensor ConvolutionGradient(const at::Tensor& x, const Matrix& taps, int64_t tokens,
                               const Matrix& dy) {
  const int64_t width = taps.columns;
  const int64_t stride = x.stride(0);
  const at::Tensor inner =
      MapRows(x, width, [&](auto& k, int64_t row, const float* in, float* out) {
        WeighEarlier(k, in, stride, row % tokens, taps, out);
        k.gate_gradient(Activation::kSilu, out, nullptr, dy.Row(row), width, out, nullptr);
      });
  return MapRows(inner, width, [&](auto& k, int64_t row, const float* in, float* out) {
    WeighEarlier(k, in, -width, tokens - 1 - row % tokens, taps, out);
  });
}

class Cpu : public Ops {
 public:
  Cpu() : Ops(at::kCPU, at::kFloat, /*on_device=*/false) {}

  at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight) const override {
    return Differentiable(x, Multiply(x, weight.t()),
                          [=](const at::Tensor& gradient) { return Multiply(gradient, weight); });
  }

  at::Tensor GroupedLinear(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                           at::IntArrayRef rows) const override {
    at::Tensor y = x.new_empty({x.size(0), weights.front().size(0)});
    const auto inputs = x.split(rows);
    const auto outputs = y.split(rows);
    std::vector<Factors> products;
    products.reserve(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) {
      products.push_back({inputs[i], weights[i].t(), outputs[i]});
    }
    MultiplyEach(std::move(products), /*add=*/false);
    return y;
  }

  at::Tensor Norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) const override {
    const int64_t width = x.size(1);
    const at::Tensor y = MapRows(
        x, width, [&, w = weight.data_ptr<float>()](auto& k, int64_t, const float* in, float* out) {
          k.norm(in, w, epsilon, width, out);
        });
    return Differentiable(x, y, [=](const at::Tensor& gradient) {
      const Matrix dy = View(gradient);
      const float* w = weight.data_ptr<float>();
      return MapRows(x, width, [&](auto& k, int64_t row, const float* in, float* out) {
        k.norm_gradient(in, w, epsilon, dy.Row(row), width, out);
      });
    });
  }

  at::Tensor Rotate(const at::Tensor& qkv, const Heads& heads,
                    const Rotation& rotation) const override {
    return Differentiable(qkv, Turn(qkv, heads, rotation, {}), [=](const at::Tensor& gradient) {
      return Turn(qkv, heads, rotation, gradient);
    });
  }

  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const override {
    return TiledAttention(qkv, heads);
  }

  at::Tensor Glu(const at::Tensor& x, Activation activation) const override {
    const int64_t half = x.size(1) / 2;
    const at::Tensor y = MapRows(x, half, [&](auto& k, int64_t, const float* in, float* out) {
      k.gate(activation, in, in + half, half, out);
    });
    return Differentiable(x, y, [=](const at::Tensor& gradient) {
      const Matrix dy = View(gradient);
      return MapRows(x, 2 * half, [&](auto& k, int64_t row, const float* in, float* out) {
        k.gate_gradient(activation, in, in + half, dy.Row(row), half, out, out + half);
      });
    });
  }

  at::Tensor Convolve(const at::Tensor& x, const at::Tensor& taps, int64_t tokens) const override {
    const Matrix weights = View(taps);
    const int64_t stride = x.stride(0);
    const at::Tensor y =
        MapRows(x, x.size(1), [&](auto& k, int64_t row, const float* in, float* out) {
          WeighEarlier(k, in, stride, row % tokens, weights, out);
          k.gate(Activation::kSilu, out, nullptr, weights.columns, out);
        });
    return Differentiable(x, y, [=](const at::Tensor& gradient) {
      return ConvolutionGradient(x, View(taps), tokens, View(gradient));
    });
  }

  at::Tensor DeltaRule(const at::Tensor& x, const Delta& delta) const override {
    return ChunkedDeltaRule(x, delta);
  }
};

class AttendingInShorts final : public Cpu {
 public:
  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads) const override {
    return AttentionInShorts(qkv, heads);
  }
};

}  // namespace

const Ops& CpuOpsAttendingInShorts() {
  static const AttendingInShorts kOps;
  return kOps;
}

const Ops& CpuOps() {
  static const Cpu kOps;
  return kOps;
}

}  // namespace quarry
