#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace quarry {

// How a block's tokens see those before them.
enum class Mixing { kFull, kWindowed, kDelta };

enum class Activation { kSilu, kGelu, kSigmoid };

struct Rope {
  // Radians per position for each pair of channels that turns, with any scaling applied, and the
  // factor on their sines and cosines.
  std::vector<float> frequencies;
  float gain = 1;
  // If not empty, these serve all positions of a sample that is longer than `short_tokens`.
  std::vector<float> long_frequencies;
  int64_t short_tokens = 0;
};

// A gated delta net.
struct DeltaShape {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  // Tokens that the convolution spans.
  int64_t taps = 0;
  // The projections are stored key head by key head, not kind by kind.
  bool interleaved = false;

  int64_t keys() const { return key_heads * key_width; }
  int64_t values() const { return value_heads * value_width; }
};

// Added to the squared length of a delta net's query or key.
inline constexpr float kDeltaEpsilon = 1e-6F;

struct ExpertShape {
  int64_t count = 0;
  // How many each token goes to, and whether their weights are made to sum to one.
  int64_t active = 0;
  bool renormalize = false;
  int64_t width = 0;
  // Of an expert that takes every token. Zero: there is none.
  int64_t shared_width = 0;
  // block_sparse_moe, w1, w3 and w2.
  bool mixtral_names = false;
};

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

  // For each block. A multi-token-prediction (MTP) block comes last, and is not among `blocks`.
  std::vector<Mixing> mixing;
  std::vector<bool> has_experts;

  // For full and for windowed attention. A window counts the token itself.
  Rope rope;
  Rope window_rope;
  int64_t window = 0;
  DeltaShape delta;
  ExpertShape experts;

  bool qk_norm = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  // Each query head is followed by a gate on its attention.
  bool gated_attention = false;
  // q/k/v, and gate/up, are stored as one layer.
  bool joined_layers = false;
  // The outputs of attention and the MLP are normalized too.
  bool sandwich_norms = false;
  // Added to the weight of every norm but the delta net's.
  float norm_offset = 0;
  // Factors on normalized queries, and on embeddings.
  float query_gain = 1;
  float embedding_gain = 1;
  Activation activation = Activation::kSilu;
  // Logits approach this softly. Zero: they are not capped.
  float logit_cap = 0;

  // Of the decoder's tensors.
  std::string prefix = "model.";
  std::string head_layer = "lm_head";
  bool tied = false;
  // Rows and columns that share a scale in an FP8 source. Zero: all of them.
  int64_t fp8_rows = 0;
  int64_t fp8_columns = 0;

  bool has_mtp() const { return std::ssize(mixing) > blocks; }
  std::string embedding() const { return prefix + "embed_tokens.weight"; }
  std::string final_norm() const { return prefix + "norm.weight"; }
  std::string head() const { return tied ? embedding() : head_layer + ".weight"; }
};

// The form in which jobs carry it. Equal architectures give equal text.
std::string ToJson(const Architecture& architecture);
Architecture ArchitectureFromJson(std::string_view json);

}  // namespace quarry
