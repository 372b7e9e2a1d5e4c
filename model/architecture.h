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

// One of a block's linear layers.
struct LinearShape {
  // After the block's prefix: "self_attn.q_proj".
  std::string name;
  int64_t outputs = 0;
  int64_t inputs = 0;
  bool bias = false;
};

// The linear layers of a block that read the same input; servers fuse them.
using LayerSet = std::vector<LinearShape>;

// In the order of computation: q/k/v, o, gate/up, down.
std::vector<LayerSet> LayerSets(const Architecture& architecture);

// Checkpoint name -> shape of every tensor in a block, norms included.
std::map<std::string, std::vector<int64_t>> BlockTensors(const Architecture& architecture,
                                                         int64_t block);

}  // namespace quarry
