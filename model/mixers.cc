#include "model/mixers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

namespace quarry {
namespace {

// Each row has `heads` runs of columns, each with parts of these widths. Gives each kind of part as
// a matrix of its own.
std::vector<at::Tensor> Deal(const at::Tensor& x, int64_t heads, at::IntArrayRef widths) {
  std::vector<at::Tensor> parts = x.unflatten(1, {heads, -1}).split(widths, 2);
  for (at::Tensor& part : parts) part = part.flatten(1);
  return parts;
}

class Attention final : public Mixer {
 public:
  Attention(const Architecture& a, int64_t block, const TensorLoader& load, const Ops& ops)
      : ops_(ops),
        heads_{a.heads, a.kv_heads, a.head_width, 0,
               a.mixing[block] == Mixing::kWindowed ? a.window : 0},
        gated_(a.gated_attention),
        rope_(heads_.window > 0 ? a.window_rope : a.rope),
        rotation_{.epsilon = a.norm_epsilon} {
    if (!a.qk_norm) return;
    const std::string prefix = BlockPrefix(a, block);
    rotation_.norm =
        at::cat({LoadNorm(a, load, prefix + kQueryNorm).mul(a.query_gain).expand({a.heads, -1}),
                 LoadNorm(a, load, prefix + kKeyNorm).expand({a.kv_heads, -1})});
  }

  at::Tensor Mix(const at::Tensor& /*input*/, const at::Tensor& projected, int64_t tokens,
                 MixerCache* cache) override {
    heads_.tokens = tokens;
    if (!gated_) return Attend(projected, cache);
    const int64_t width = heads_.width;
    const auto parts = projected.split({2 * heads_.queries * width, 2 * heads_.keys * width}, 1);
    const auto own = Deal(parts[0], heads_.queries, {width, width});
    const at::Tensor attended = Attend(at::cat({own[0], parts[1]}, 1), cache);
    return ops_.Glu(at::cat({own[1], attended}, 1), Activation::kSigmoid);
  }

 private:
  at::Tensor Attend(const at::Tensor& qkv, MixerCache* cache) {
    MakeTables(cache != nullptr ? cache->capacity : heads_.tokens);
    if (cache == nullptr) return ops_.Attend(ops_.Rotate(qkv, heads_, rotation_), heads_);

    const int64_t samples = qkv.size(0);
    const int64_t position = cache->length++;
    if (position == 0) {
      cache->memory = qkv.new_empty({samples, 2 * heads_.keys, cache->capacity, heads_.width});
    }
    const Rotation here{rotation_.cos.narrow(0, position, 1), rotation_.sin.narrow(0, position, 1),
                        rotation_.norm, rotation_.epsilon};
    const auto parts = ops_.Rotate(qkv, heads_, here)
                           .view({samples, -1, heads_.width})
                           .split({heads_.queries, 2 * heads_.keys}, 1);
    cache->memory.select(2, position).copy_(parts[1]);
    const auto seen = cache->memory.slice(2, heads_.FirstSeen(position), position + 1).chunk(2, 1);
    // The query heads that share a key head stand in for its positions.
    const at::Tensor queries = parts[0].view({samples, heads_.keys, -1, heads_.width});
    return at::scaled_dot_product_attention(queries, seen[0], seen[1]).reshape({samples, -1});
  }

  void MakeTables(int64_t tokens) {
    if (rotation_.cos.defined() && rotation_.cos.size(0) == tokens) return;
    const bool is_long = !rope_.long_frequencies.empty() && tokens > rope_.short_tokens;
    const std::vector<float>& frequencies = is_long ? rope_.long_frequencies : rope_.frequencies;
    rotation_.cos = at::empty({tokens, std::ssize(frequencies)});
    rotation_.sin = at::empty(rotation_.cos.sizes());
    float* cos = rotation_.cos.data_ptr<float>();
    float* sin = rotation_.sin.data_ptr<float>();
    for (int64_t position = 0; position < tokens; ++position) {
      for (const float frequency : frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        *cos++ = rope_.gain * std::cos(angle);
        *sin++ = rope_.gain * std::sin(angle);
      }
    }
    rotation_.cos = rotation_.cos.to(ops_.device());
    rotation_.sin = rotation_.sin.to(ops_.device());
  }

  const Ops& ops_;
  Heads heads_;
  bool gated_;
  Rope rope_;
  Rotation rotation_;
};

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const Architecture& a, int64_t block, const TensorLoader& load, const Ops& ops)
      : ops_(ops),
        shape_(a.delta),
        epsilon_(a.norm_epsilon),
        gates_(LoadMatrix(GateLayers(a, {block, Unit::kMixer}), load, ops.options())) {
    const auto own = [&](const char* name) {
      return load(BlockPrefix(a, block) + name).to(at::kFloat);
    };
    taps_ = own(kDeltaConvolution).squeeze(1).t().contiguous();
    rates_ = own(kDeltaLogRates).exp();
    biases_ = own(kDeltaBiases);
    norm_ = own(kDeltaNorm);
    if (shape_.interleaved) {
      const int64_t group = shape_.value_heads / shape_.key_heads;
      gates_ = at::cat(Deal(gates_.t(), shape_.key_heads, {group, group}), 1).t().contiguous();
    }
  }

  at::Tensor Mix(const at::Tensor& input, const at::Tensor& projected, int64_t tokens,
                 MixerCache* cache) override {
    const auto [qkv, gate] = Separate(projected);
    Delta delta{shape_, tokens, rates_, biases_};
    at::Tensor convolved;
    if (cache == nullptr) {
      convolved = ops_.Convolve(qkv, taps_, tokens);
    } else {
      Remember(qkv, *cache);
      const at::Tensor all = ops_.Convolve(cache->recent.flatten(0, 1), taps_, shape_.taps);
      convolved = all.view_as(cache->recent).select(1, -1);
      delta.states = cache->memory;
    }
    const at::Tensor read =
        ops_.DeltaRule(at::cat({convolved, ops_.Linear(input, gates_)}, 1), delta);
    const at::Tensor normed = ops_.Norm(read.view({-1, shape_.value_width}), norm_, epsilon_);
    return ops_.Glu(at::cat({gate, normed.view_as(read)}, 1), Activation::kSilu);
  }

 private:
  // Into all queries, keys and values, and the gate on the output.
  std::pair<at::Tensor, at::Tensor> Separate(const at::Tensor& projected) const {
    if (!shape_.interleaved) {
      const auto parts = projected.split({2 * shape_.keys() + shape_.values(), shape_.values()}, 1);
      return {parts[0], parts[1]};
    }
    const int64_t values = shape_.values() / shape_.key_heads;
    const auto parts =
        Deal(projected, shape_.key_heads, {shape_.key_width, shape_.key_width, values, values});
    return {at::cat({parts[0], parts[1], parts[2]}, 1), parts[3]};
  }

  void Remember(const at::Tensor& qkv, MixerCache& cache) const {
    if (cache.length++ == 0) {
      cache.recent = qkv.new_zeros({qkv.size(0), shape_.taps, qkv.size(1)});
      cache.memory =
          qkv.new_zeros({qkv.size(0), shape_.value_heads, shape_.key_width, shape_.value_width});
    }
    cache.recent = at::cat({cache.recent.slice(1, 1), qkv.unsqueeze(1)}, 1);
  }

  const Ops& ops_;
  DeltaShape shape_;
  float epsilon_;
  at::Tensor gates_;
  at::Tensor taps_;
  at::Tensor rates_;
  at::Tensor biases_;
  at::Tensor norm_;
};

}  // namespace

std::unique_ptr<Mixer> MakeMixer(const Architecture& architecture, int64_t block,
                                 const TensorLoader& load, const Ops& ops) {
  const TensorLoader there = LoadOnto(ops.device(), load);
  if (architecture.mixing[block] == Mixing::kDelta) {
    return std::make_unique<DeltaNet>(architecture, block, there, ops);
  }
  return std::make_unique<Attention>(architecture, block, there, ops);
}

}  // namespace quarry
