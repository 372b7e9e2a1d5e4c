#include <cmath>
#include <format>

#include "stages/formats/onnx/mixers.h"

namespace quarry::onnx_export {
namespace {

// Runs an operator whose fourth input and second output are a state of this kind and shape.
Value WithState(const Builder& b, const std::string& scope, const std::string& op, Values inputs,
                const Attributes& attributes, const std::string& state, const Shape& shape) {
  inputs.insert(inputs.begin() + 3, b.graph.Input("past." + state, b.type, shape));
  const Values outputs = b.graph.Op(scope, op, 2, inputs, attributes);
  b.graph.Output(outputs[1], "present." + state, b.type, shape);
  return outputs[0];
}

Value Convolve(const Builder& b, const std::string& scope, int64_t block, const Value& x) {
  const DeltaShape& d = b.a.delta;
  const int64_t width = 2 * d.keys() + d.values();
  const std::string name = WeightName(scope) + ".conv1d.";
  const auto swap = [&](const Value& own) {
    return b.Op(scope, "Transpose", {own}, {{"perm", std::vector<int64_t>{0, 2, 1}}});
  };
  return swap(WithState(b, scope, "CausalConvWithState",
                        {swap(x),
                         b.Tensor(name + "weight", BlockPrefix(b.a, block) + kDeltaConvolution,
                                  b.type, {width, 1, d.taps}),
                         b.graph.Weight(name + "bias", b.type, {width}, {})},
                        {{"ndim", 1}, {"activation", "silu"}}, std::format("{}.conv", block),
                        {kBatch, width, d.taps - 1}));
}

// Gives each head a length of one.
Value UnitLength(const Builder& b, const std::string& scope, const Value& x) {
  const DeltaShape& d = b.a.delta;
  if (b.type == kFp32) {
    // An RMS norm can add the model's epsilon. Beside 16-bit rounding, that is not missed.
    const auto width = static_cast<float>(d.key_width);
    return b.HeadNorm(scope, x, b.graph.Float(b.type, 1 / std::sqrt(width), d.key_width),
                      d.key_heads, d.key_width, kDeltaEpsilon / width);
  }
  const Value heads = b.Reshape(scope, x, {d.key_heads, d.key_width});
  return b.Reshape(scope, b.Op(scope, "LpNormalization", {heads}, {{"axis", -1}, {"p", 2}}),
                   {d.keys()});
}

// The logarithm of each state's decay, and the strength of each token's writing.
Values Gates(const Builder& b, const std::string& scope, int64_t block, const Value& x) {
  const DeltaShape& d = b.a.delta;
  const std::string own = scope + "/ba_proj";
  const int64_t group = d.value_heads / d.key_heads;
  const Value both = b.Linear(own, GateLayers(b.a, {block, Unit::kMixer}), x);
  const Values ba = d.interleaved ? b.Deal(own, both, d.key_heads, {group, group})
                                  : b.Split(own, both, {d.value_heads, d.value_heads});
  const std::string prefix = BlockPrefix(b.a, block);
  const Value biases =
      b.Tensor(WeightName(scope) + ".dt_bias", prefix + kDeltaBiases, kFp32, {d.value_heads});
  const Value rates = b.Tensor(WeightName(scope) + ".neg_exp_A", prefix + kDeltaLogRates, kFp32,
                               {d.value_heads}, Content::kDecayRates);
  if (b.provider.has_fused_ops) {
    return b.graph.Op(scope, "LinearAttentionGate", 2, {ba[1], biases, rates, ba[0]}, {});
  }
  const Value steps =
      b.Op(own, "Softplus", {b.Op(own, "Add", {b.Cast(own, ba[1], b.type, kFp32), biases})});
  return {b.Cast(own, b.Op(own, "Mul", {steps, rates}), kFp32, b.type),
          b.Op(own, "Sigmoid", {ba[0]})};
}

Value GatedNorm(const Builder& b, const std::string& scope, int64_t block, const Value& x,
                const Value& gate) {
  const DeltaShape& d = b.a.delta;
  const Value factors = b.Tensor(WeightName(scope) + ".weight",
                                 BlockPrefix(b.a, block) + kDeltaNorm, b.type, {d.value_width});
  if (b.provider.has_fused_ops) {
    return b.Op(scope, "GatedRMSNorm", {x, factors, gate}, {{"epsilon", b.a.norm_epsilon}});
  }
  const Value normed =
      b.HeadNorm(scope, x, factors, d.value_heads, d.value_width, b.a.norm_epsilon);
  const Value gated = b.Op(
      scope, "Mul",
      {b.Cast(scope, normed, b.type, kFp32), b.Silu(scope, b.Cast(scope, gate, b.type, kFp32))});
  return b.Cast(scope, gated, kFp32, b.type);
}

}  // namespace

Value DeltaNet(const Builder& b, const std::string& scope, int64_t block, const Value& x) {
  const DeltaShape& d = b.a.delta;
  const std::vector<LayerSet> sets = LayerSets(b.a, {block, Unit::kMixer});
  const std::string own = scope + "/qkvz_proj";

  const Value projected = b.Linear(own, sets[0], x);
  Values halves;
  if (d.interleaved) {
    const int64_t values = d.values() / d.key_heads;
    const Values parts =
        b.Deal(own, projected, d.key_heads, {d.key_width, d.key_width, values, values});
    halves = {b.Op(own, "Concat", {parts[0], parts[1], parts[2]}, {{"axis", -1}}), parts[3]};
  } else {
    halves = b.Split(own, projected, {2 * d.keys() + d.values(), d.values()});
  }

  const Values qkv =
      b.Split(scope, Convolve(b, scope, block, halves[0]), {d.keys(), d.keys(), d.values()});
  const Values gates = Gates(b, scope, block, x);
  const Value read = WithState(
      b, scope, "LinearAttention",
      {UnitLength(b, scope + "/q_norm", qkv[0]), UnitLength(b, scope + "/k_norm", qkv[1]), qkv[2],
       gates[0], gates[1]},
      {{"q_num_heads", d.key_heads},
       {"kv_num_heads", d.value_heads},
       {"update_rule", "gated_delta"},
       {"scale", 1 / std::sqrt(static_cast<float>(d.key_width))}},
      std::format("{}.recurrent", block), {kBatch, d.value_heads, d.key_width, d.value_width});
  return b.Linear(scope + "/out_proj", sets[1],
                  GatedNorm(b, scope + "/norm", block, read, halves[1]));
}

}  // namespace quarry::onnx_export
