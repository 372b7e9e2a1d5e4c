#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "model/architecture.h"

namespace quarry {

// A part of the model that is computed or tuned as one.
struct Unit {
  // Jobs store these by value.
  enum Span {
    // A block without experts.
    kBlock,
    // The halves of a block with experts.
    kMixer,
    kExperts,
    // One expert, as if it were the whole second half.
    kExpert,
    kHead
  };

  int64_t block = 0;
  Span span = kBlock;
  // The shared expert comes after the routed ones.
  int64_t expert = 0;

  bool operator==(const Unit&) const = default;
};

// The units that a forward pass takes in turn: those of the main blocks, or those of the MTP block,
// if there is one.
std::vector<Unit> MainUnits(const Architecture& architecture);
std::vector<Unit> MtpUnits(const Architecture& architecture);
// Both, and the head.
std::vector<Unit> AllUnits(const Architecture& architecture);

// "block 3", "block 3's experts".
std::string UnitName(const Architecture& architecture, const Unit& unit);

// "model.layers.3."
std::string BlockPrefix(const Architecture& architecture, int64_t block);
// "model.layers.3.mlp.experts.7".
std::string ExpertName(const Architecture& architecture, int64_t block, int64_t expert);
// What the name of a routed expert's layer has before the expert's number.
inline constexpr std::string_view kRoutedPart = ".experts.";
inline bool IsRouted(const std::string& layer) { return layer.contains(kRoutedPart); }
// With the shared one.
int64_t ExpertCount(const Architecture& architecture);

// Tensors that are not linear layers, after their block's prefix.
inline constexpr const char* kMixerNorm = "input_layernorm.weight";
inline constexpr const char* kAfterMixerNorm = "post_attention_layernorm.weight";
inline constexpr const char* kBeforeMlpNorm = "pre_feedforward_layernorm.weight";
inline constexpr const char* kAfterMlpNorm = "post_feedforward_layernorm.weight";
inline constexpr const char* kQueryNorm = "self_attn.q_norm.weight";
inline constexpr const char* kKeyNorm = "self_attn.k_norm.weight";
inline constexpr const char* kDeltaConvolution = "linear_attn.conv1d.weight";
inline constexpr const char* kDeltaLogRates = "linear_attn.A_log";
inline constexpr const char* kDeltaBiases = "linear_attn.dt_bias";
inline constexpr const char* kDeltaNorm = "linear_attn.norm.weight";

// Around the MTP block.
inline constexpr const char* kMtpJoin = "mtp.fc.weight";
inline constexpr const char* kMtpEmbeddingNorm = "mtp.pre_fc_norm_embedding.weight";
inline constexpr const char* kMtpHiddenNorm = "mtp.pre_fc_norm_hidden.weight";
inline constexpr const char* kMtpFinalNorm = "mtp.norm.weight";

struct Layer {
  // "model.layers.3.self_attn.q_proj".
  std::string name;
  int64_t outputs = 0;
};

// The linear layers that read one input. Quarry and servers alike treat them as one matrix, with
// their rows in this order.
struct LayerSet {
  enum Role { kIntoMixer, kOutOfMixer, kGateUp, kDown, kLogits, kGates };

  Role role = kGates;
  std::vector<Layer> layers;
  int64_t inputs = 0;
  bool bias = false;
  // The names of the norms on the residual stream that it reads, and on its output. Empty for none.
  std::string norm_before;
  std::string norm_after;
  // Servers fuse all such sets of a block.
  bool routed = false;

  int64_t outputs() const;
  int64_t weights() const { return outputs() * inputs; }
  bool adds_to_residual() const { return role == kOutOfMixer || role == kDown; }
};

// The sets that can be quantized, in the order of computation. Each expert has two.
std::vector<LayerSet> LayerSets(const Architecture& architecture, const Unit& unit);

// The narrow layers that steer a unit, and always stay in float: the delta net's gates, or the
// router and then the shared expert's gate. There may be none.
LayerSet GateLayers(const Architecture& architecture, const Unit& unit);

// By checkpoint name, with experts one by one.
using TensorShapes = std::map<std::string, std::vector<int64_t>>;
TensorShapes UnitTensors(const Architecture& architecture, const Unit& unit);
// What makes the MTP block's input.
TensorShapes MtpInputTensors(const Architecture& architecture);
TensorShapes ModelTensors(const Architecture& architecture);

}  // namespace quarry
