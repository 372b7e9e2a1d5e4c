#include "model/block.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

namespace quarry {
namespace {

// The order of LayerSets.
enum Set { kQkv, kOutput, kGateUp };

at::Tensor LoadJoined(const LayerSet& set, const TensorLoader& load, const char* suffix,
                      at::IntArrayRef shape) {
  at::Tensor joined = at::empty(shape);
  int64_t row = 0;
  for (const Layer& layer : set.layers) {
    joined.narrow(0, row, layer.outputs).copy_(load(layer.name + suffix));
    row += layer.outputs;
  }
  return joined;
}

}  // namespace

at::Tensor LoadMatrix(const LayerSet& set, const TensorLoader& load) {
  return LoadJoined(set, load, ".weight", {set.outputs(), set.inputs});
}

KeyValueCache::KeyValueCache(const Architecture& architecture, int64_t samples, int64_t capacity)
    : entries_(at::empty({samples, 2 * architecture.kv_heads, capacity, architecture.head_width})) {
}

at::Tensor KeyValueCache::Attend(const at::Tensor& qkv, const Heads& heads) {
  const int64_t samples = qkv.size(0);
  const auto parts = qkv.view({samples, -1, heads.width}).split({heads.queries, 2 * heads.keys}, 1);
  entries_.select(2, length_++).copy_(parts[1]);
  const auto seen = entries_.narrow(2, 0, length_).chunk(2, 1);
  // The query heads that share a key head stand in for its positions.
  const at::Tensor queries = parts[0].view({samples, heads.keys, -1, heads.width});
  return at::scaled_dot_product_attention(queries, seen[0], seen[1]).reshape({samples, -1});
}

Block::Block(const Architecture& architecture, int64_t index, const TensorLoader& load,
             const Ops& ops, at::ScalarType product_type)
    : architecture_(architecture),
      ops_(&ops),
      product_type_(product_type),
      sets_(LayerSets(architecture, index)),
      products_(sets_.size()),
      biases_(sets_.size()) {
  for (int i = 0; i < set_count(); ++i) {
    SetWeight(i, LoadMatrix(sets_[i], load));
    if (sets_[i].bias) biases_[i] = LoadJoined(sets_[i], load, ".bias", {sets_[i].outputs()});
  }
  const auto norm = [&](const char* name) {
    return load(BlockPrefix(architecture, index) + name).to(at::kFloat);
  };
  attention_norm_ = norm(kAttentionNorm);
  mlp_norm_ = norm(kMlpNorm);
  rotation_.epsilon = architecture.norm_epsilon;
  if (architecture.qk_norm) {
    rotation_.norm = at::cat({norm(kQueryNorm).expand({architecture.heads, -1}),
                              norm(kKeyNorm).expand({architecture.kv_heads, -1})});
  }
}

void Block::SetWeight(int set, const at::Tensor& weight) {
  SetProduct(set, [ops = ops_, weight = weight.to(product_type_)](const at::Tensor& input) {
    return ops->Linear(input, weight);
  });
}

void Block::SetProduct(int set, Product product) { products_.at(set) = std::move(product); }

at::Tensor Block::Forward(const at::Tensor& x, KeyValueCache* cache) const {
  return Advance(Begin(x), 0, set_count(), cache).residual.view_as(x);
}

Block::State Block::Begin(const at::Tensor& x) const {
  const at::Tensor rows = x.to(at::kFloat).reshape({-1, architecture_.width});
  return {rows, ops_->Norm(rows, attention_norm_, architecture_.norm_epsilon), x.size(1)};
}

Block::State Block::Advance(State state, int first, int end, KeyValueCache* cache) const {
  for (int set = first; set < end; ++set) {
    const at::Tensor y = products_[set](std::exchange(state.input, {}));
    if (biases_[set].defined()) y.add_(biases_[set]);
    if (sets_[set].adds_to_residual) state.residual = y.add_(state.residual);
    if (set == kQkv) state.input = Attention(y, state.tokens, cache);
    if (set == kOutput) state.input = ops_->Norm(y, mlp_norm_, architecture_.norm_epsilon);
    if (set == kGateUp) state.input = ops_->SwiGlu(y);
  }
  return state;
}

at::Tensor Block::Attention(const at::Tensor& qkv, int64_t tokens, KeyValueCache* cache) const {
  const Heads heads{architecture_.heads, architecture_.kv_heads, architecture_.head_width, tokens};
  const at::Tensor turned =
      ops_->Rotate(qkv, heads, RotationFor(cache != nullptr ? cache->length() : 0, tokens));
  return cache != nullptr ? cache->Attend(turned, heads) : ops_->Attend(turned, heads);
}

Rotation Block::RotationFor(int64_t first, int64_t tokens) const {
  if (!rotation_.cos.defined() || rotation_.cos.size(0) < first + tokens) {
    const int64_t positions = 2 * first + tokens;
    rotation_.cos = at::empty({positions, architecture_.head_width / 2});
    rotation_.sin = at::empty(rotation_.cos.sizes());
    float* cos = rotation_.cos.data_ptr<float>();
    float* sin = rotation_.sin.data_ptr<float>();
    for (int64_t position = 0; position < positions; ++position) {
      for (const float frequency : architecture_.rope_frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        *cos++ = architecture_.rope_gain * std::cos(angle);
        *sin++ = architecture_.rope_gain * std::sin(angle);
      }
    }
  }
  return {rotation_.cos.narrow(0, first, tokens), rotation_.sin.narrow(0, first, tokens),
          rotation_.norm, rotation_.epsilon};
}

}  // namespace quarry
