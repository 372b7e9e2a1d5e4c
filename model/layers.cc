#include "model/layers.h"

#include <format>

namespace quarry {
namespace {

std::vector<Unit> Units(const Architecture& a, int64_t first, int64_t end) {
  std::vector<Unit> units;
  for (int64_t block = first; block < end; ++block) {
    units.push_back({block, a.has_experts[block] ? Unit::kMixer : Unit::kBlock});
    if (a.has_experts[block]) units.push_back({block, Unit::kExperts});
  }
  return units;
}

bool HasMixer(const Unit& unit) { return unit.span == Unit::kBlock || unit.span == Unit::kMixer; }

std::string MlpPrefix(const Architecture& a, int64_t block) {
  return BlockPrefix(a, block) + (a.experts.mixtral_names ? "block_sparse_moe." : "mlp.");
}

void AddMixer(const Architecture& a, int64_t block, std::vector<LayerSet>& sets) {
  const std::string prefix = BlockPrefix(a, block);
  LayerSet in{.role = LayerSet::kIntoMixer, .inputs = a.width, .norm_before = prefix + kMixerNorm};
  LayerSet out{.role = LayerSet::kOutOfMixer,
               .norm_after = a.sandwich_norms ? prefix + kAfterMixerNorm : ""};
  if (a.mixing[block] == Mixing::kDelta) {
    const std::string own = prefix + "linear_attn.";
    const int64_t qkv = 2 * a.delta.keys() + a.delta.values();
    in.layers = {{own + "in_proj_qkv", qkv}, {own + "in_proj_z", a.delta.values()}};
    if (a.delta.interleaved) in.layers = {{own + "in_proj_qkvz", in.outputs()}};
    out.layers = {{own + "out_proj", a.width}};
    out.inputs = a.delta.values();
  } else {
    const std::string own = prefix + "self_attn.";
    const int64_t kv = a.kv_heads * a.head_width;
    out.inputs = a.heads * a.head_width;
    in.layers = {{own + "q_proj", (a.gated_attention ? 2 : 1) * out.inputs},
                 {own + "k_proj", kv},
                 {own + "v_proj", kv}};
    if (a.joined_layers) in.layers = {{own + "qkv_proj", in.outputs()}};
    out.layers = {{own + "o_proj", a.width}};
    in.bias = a.qkv_bias;
    out.bias = a.output_bias;
  }
  sets.insert(sets.end(), {in, out});
}

void AddMlp(const Architecture& a, const Unit& unit, std::vector<LayerSet>& sets) {
  const std::string prefix = BlockPrefix(a, unit.block);
  const bool dense = unit.span == Unit::kBlock;
  const bool routed = !dense && unit.expert < a.experts.count;
  const int64_t width = dense ? a.mlp_width : routed ? a.experts.width : a.experts.shared_width;
  const std::string own =
      dense ? MlpPrefix(a, unit.block) : ExpertName(a, unit.block, unit.expert) + ".";
  const auto name = [&](const char* usual, const char* mixtral) {
    return own + (a.experts.mixtral_names ? mixtral : usual);
  };
  LayerSet in{.role = LayerSet::kGateUp,
              .layers = {{name("gate_proj", "w1"), width}, {name("up_proj", "w3"), width}},
              .inputs = a.width,
              .bias = a.mlp_bias,
              .norm_before = prefix + (a.sandwich_norms ? kBeforeMlpNorm : kAfterMixerNorm),
              .routed = routed};
  if (a.joined_layers) in.layers = {{own + "gate_up_proj", 2 * width}};
  sets.push_back(std::move(in));
  sets.push_back({.role = LayerSet::kDown,
                  .layers = {{name("down_proj", "w2"), a.width}},
                  .inputs = width,
                  .bias = a.mlp_bias,
                  .norm_after = a.sandwich_norms ? prefix + kAfterMlpNorm : "",
                  .routed = routed});
}

void AddTensors(const Architecture& a, const LayerSet& set, TensorShapes& shapes) {
  for (const std::string& norm : {set.norm_before, set.norm_after}) {
    if (!norm.empty()) shapes[norm] = {a.width};
  }
  for (const Layer& layer : set.layers) {
    shapes[set.role == LayerSet::kLogits ? a.head() : layer.name + ".weight"] = {layer.outputs,
                                                                                 set.inputs};
    if (set.bias) shapes[layer.name + ".bias"] = {layer.outputs};
  }
}

}  // namespace

std::vector<Unit> MainUnits(const Architecture& a) { return Units(a, 0, a.blocks); }

std::vector<Unit> MtpUnits(const Architecture& a) {
  return Units(a, a.blocks, std::ssize(a.mixing));
}

std::vector<Unit> AllUnits(const Architecture& a) {
  std::vector<Unit> units = Units(a, 0, std::ssize(a.mixing));
  units.push_back({.span = Unit::kHead});
  return units;
}

std::string UnitName(const Architecture& a, const Unit& unit) {
  if (unit.span == Unit::kHead) return "the head";
  std::string block = unit.block < a.blocks ? std::format("block {}", unit.block) : "the MTP block";
  if (unit.span == Unit::kBlock) return block;
  return block + (unit.span == Unit::kMixer ? "'s attention" : "'s experts");
}

std::string BlockPrefix(const Architecture& a, int64_t block) {
  return block < a.blocks ? std::format("{}layers.{}.", a.prefix, block) : "mtp.layers.0.";
}

std::string ExpertName(const Architecture& a, int64_t block, int64_t expert) {
  return MlpPrefix(a, block) +
         (expert < a.experts.count ? std::format("experts.{}", expert) : "shared_expert");
}

int64_t ExpertCount(const Architecture& a) {
  return a.experts.count + (a.experts.shared_width > 0 ? 1 : 0);
}

int64_t LayerSet::outputs() const {
  int64_t sum = 0;
  for (const Layer& layer : layers) sum += layer.outputs;
  return sum;
}

std::vector<LayerSet> LayerSets(const Architecture& a, const Unit& unit) {
  std::vector<LayerSet> sets;
  if (HasMixer(unit)) AddMixer(a, unit.block, sets);
  if (unit.span == Unit::kBlock || unit.span == Unit::kExpert) AddMlp(a, unit, sets);
  for (int64_t expert = 0; unit.span == Unit::kExperts && expert < ExpertCount(a); ++expert) {
    AddMlp(a, {unit.block, Unit::kExpert, expert}, sets);
  }
  if (unit.span == Unit::kHead) {
    sets.push_back({.role = LayerSet::kLogits,
                    .layers = {{a.head_layer, a.vocabulary}},
                    .inputs = a.width,
                    .norm_before = a.final_norm()});
  }
  return sets;
}

LayerSet GateLayers(const Architecture& a, const Unit& unit) {
  LayerSet set{.inputs = a.width};
  if (HasMixer(unit) && a.mixing[unit.block] == Mixing::kDelta) {
    const std::string own = BlockPrefix(a, unit.block) + "linear_attn.in_proj_";
    set.layers = {{own + "b", a.delta.value_heads}, {own + "a", a.delta.value_heads}};
    if (a.delta.interleaved) set.layers = {{own + "ba", set.outputs()}};
  } else if (unit.span == Unit::kExperts) {
    const std::string own = MlpPrefix(a, unit.block);
    set.layers = {{own + "gate", a.experts.count}};
    if (a.experts.shared_width > 0) set.layers.push_back({own + "shared_expert_gate", 1});
  }
  return set;
}

TensorShapes UnitTensors(const Architecture& a, const Unit& unit) {
  TensorShapes shapes;
  for (const LayerSet& set : LayerSets(a, unit)) AddTensors(a, set, shapes);
  AddTensors(a, GateLayers(a, unit), shapes);
  if (!HasMixer(unit)) return shapes;
  const std::string prefix = BlockPrefix(a, unit.block);
  if (a.mixing[unit.block] == Mixing::kDelta) {
    shapes[prefix + kDeltaConvolution] = {2 * a.delta.keys() + a.delta.values(), 1, a.delta.taps};
    shapes[prefix + kDeltaLogRates] = shapes[prefix + kDeltaBiases] = {a.delta.value_heads};
    shapes[prefix + kDeltaNorm] = {a.delta.value_width};
  } else if (a.qk_norm) {
    shapes[prefix + kQueryNorm] = shapes[prefix + kKeyNorm] = {a.head_width};
  }
  return shapes;
}

TensorShapes MtpInputTensors(const Architecture& a) {
  return {{a.embedding(), {a.vocabulary, a.width}},
          {a.final_norm(), {a.width}},
          {kMtpEmbeddingNorm, {a.width}},
          {kMtpHiddenNorm, {a.width}},
          {kMtpJoin, {a.width, 2 * a.width}}};
}

TensorShapes ModelTensors(const Architecture& a) {
  TensorShapes shapes = {{a.embedding(), {a.vocabulary, a.width}}};
  for (const Unit& unit : AllUnits(a)) shapes.merge(UnitTensors(a, unit));
  if (a.has_mtp()) {
    shapes.merge(MtpInputTensors(a));
    shapes[kMtpFinalNorm] = {a.width};
  }
  return shapes;
}

}  // namespace quarry
