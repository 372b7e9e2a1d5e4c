#include "model/architecture.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>

namespace quarry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Architecture, vocabulary, width, mlp_width, heads, kv_heads,
                                   head_width, blocks, norm_epsilon, rope_frequencies, rope_gain,
                                   qk_norm, qkv_bias, output_bias, mlp_bias, block_prefix,
                                   embedding, final_norm, head)

std::string ToJson(const Architecture& architecture) { return nlohmann::json(architecture).dump(); }

Architecture ArchitectureFromJson(std::string_view json) { return nlohmann::json::parse(json); }

std::string BlockPrefix(const Architecture& architecture, int64_t block) {
  return std::format("{}{}.", architecture.block_prefix, block);
}

int64_t LayerSet::outputs() const {
  int64_t sum = 0;
  for (const Layer& layer : layers) sum += layer.outputs;
  return sum;
}

std::vector<LayerSet> LayerSets(const Architecture& a, int64_t block) {
  const std::string attention = BlockPrefix(a, block) + "self_attn.";
  const std::string mlp = BlockPrefix(a, block) + "mlp.";
  const int64_t q = a.heads * a.head_width;
  const int64_t kv = a.kv_heads * a.head_width;
  return {
      {{{attention + "q_proj", q}, {attention + "k_proj", kv}, {attention + "v_proj", kv}},
       a.width,
       a.qkv_bias},
      {{{attention + "o_proj", a.width}}, q, a.output_bias, true},
      {{{mlp + "gate_proj", a.mlp_width}, {mlp + "up_proj", a.mlp_width}}, a.width, a.mlp_bias},
      {{{mlp + "down_proj", a.width}}, a.mlp_width, a.mlp_bias, true},
  };
}

int64_t BlockWeights(const Architecture& architecture) {
  int64_t sum = 0;
  for (const LayerSet& set : LayerSets(architecture, 0)) sum += set.outputs() * set.inputs;
  return sum;
}

double ForwardCost(const Architecture& a, int64_t tokens) {
  const int64_t attention = tokens * a.heads * a.head_width;
  return 2.0 * static_cast<double>(tokens * (BlockWeights(a) + attention));
}

int64_t SliceSamples(int64_t tokens) { return std::max<int64_t>(1, kSliceTokens / tokens); }

uint64_t SliceBytes(const Architecture& architecture, int64_t tokens) {
  int64_t values = 0;
  for (const LayerSet& set : LayerSets(architecture, 0)) values += set.inputs + set.outputs();
  return values * tokens * SliceSamples(tokens) * sizeof(float);
}

uint64_t KeyValueBytes(const Architecture& a, int64_t tokens) {
  return 2 * a.blocks * tokens * a.kv_heads * a.head_width * sizeof(float);
}

int64_t SamplingBatch(const Architecture& architecture, int64_t tokens) {
  constexpr uint64_t kBudget = 1'600'000'000;
  return std::clamp<int64_t>(kBudget / KeyValueBytes(architecture, tokens), 8, 64);
}

TensorShapes BlockTensors(const Architecture& architecture, int64_t block) {
  const std::string prefix = BlockPrefix(architecture, block);
  TensorShapes shapes = {{prefix + kAttentionNorm, {architecture.width}},
                         {prefix + kMlpNorm, {architecture.width}}};
  if (architecture.qk_norm) {
    shapes[prefix + kQueryNorm] = shapes[prefix + kKeyNorm] = {architecture.head_width};
  }
  for (const LayerSet& set : LayerSets(architecture, block)) {
    for (const Layer& layer : set.layers) {
      shapes[layer.name + ".weight"] = {layer.outputs, set.inputs};
      if (set.bias) shapes[layer.name + ".bias"] = {layer.outputs};
    }
  }
  return shapes;
}

TensorShapes ModelTensors(const Architecture& a) {
  TensorShapes shapes = {{a.embedding, {a.vocabulary, a.width}},
                         {a.head, {a.vocabulary, a.width}},
                         {a.final_norm, {a.width}}};
  for (int64_t block = 0; block < a.blocks; ++block) shapes.merge(BlockTensors(a, block));
  return shapes;
}

}  // namespace quarry
