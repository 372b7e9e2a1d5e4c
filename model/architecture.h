#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace quarry {

// A decoder's mathematics and tensor names, whatever family and config spelling it came from.
struct Architecture {
  int64_t blocks = 0;
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  float norm_epsilon = 0;

  // Radians per position for each of the head_width / 2 channel pairs, with any RoPE scaling
  // applied, and the factor on their sines and cosines.
  std::vector<float> rope_frequencies;
  float rope_gain = 1;

  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;

  std::string block_prefix = "model.layers.";
  std::string embedding = "model.embed_tokens.weight";
  std::string final_norm = "model.norm.weight";
  // Equals `embedding` where the two are tied.
  std::string head = "lm_head.weight";
};

// The form in which jobs carry it. Equal architectures give equal text.
std::string ToJson(const Architecture& architecture);
Architecture ArchitectureFromJson(std::string_view json);

// "model.layers.3."
std::string BlockPrefix(const Architecture& architecture, int64_t block);

// A block's norms, after its prefix.
inline constexpr const char* kAttentionNorm = "input_layernorm.weight";
inline constexpr const char* kMlpNorm = "post_attention_layernorm.weight";
inline constexpr const char* kQueryNorm = "self_attn.q_norm.weight";
inline constexpr const char* kKeyNorm = "self_attn.k_norm.weight";

struct Layer {
  // "model.layers.3.self_attn.q_proj".
  std::string name;
  int64_t outputs = 0;
};

// The linear layers that read one input. Quarry and servers alike treat them as one matrix, with
// their rows in this order.
struct LayerSet {
  std::vector<Layer> layers;
  int64_t inputs = 0;
  bool bias = false;
  bool adds_to_residual = false;

  int64_t outputs() const;
};

// In the order of computation: q/k/v, o, gate/up, down.
std::vector<LayerSet> LayerSets(const Architecture& architecture, int64_t block);

// By checkpoint name.
using TensorShapes = std::map<std::string, std::vector<int64_t>>;
TensorShapes BlockTensors(const Architecture& architecture, int64_t block);
TensorShapes ModelTensors(const Architecture& architecture);

// The number of weights in a block's linear layers.
int64_t BlockWeights(const Architecture& architecture);

// The floating-point operations of one block's forward pass over one sample.
double ForwardCost(const Architecture& architecture, int64_t tokens);

// Jobs take samples a slice at a time. Its size depends on the sample length alone, so that every
// worker sums in the same order.
inline constexpr int64_t kSliceTokens = 1024;
int64_t SliceSamples(int64_t tokens);

// The memory of one slice's activations in a block.
uint64_t SliceBytes(const Architecture& architecture, int64_t tokens);

// Up to this many attention weights are kept for a backward pass. More are computed again.
inline constexpr int64_t kKeptAttentionWeights = 1 << 25;

// The memory of one sample's keys and values while the model writes it, and how many samples it
// writes at once.
uint64_t KeyValueBytes(const Architecture& architecture, int64_t tokens);
int64_t SamplingBatch(const Architecture& architecture, int64_t tokens);

}  // namespace quarry
