#include "stages/formats/onnx/mlps.h"

#include <limits>

namespace quarry::onnx_export {
namespace {

// The operator applies softmax to the router's `logits`, and picks the experts. Their weights sum
// to one: on a CPU, QMoE makes them so whatever it is told.
Value RoutedExperts(const Builder& b, const std::string& scope, int64_t block, const Value& x,
                    const Value& logits) {
  const ExpertShape& e = b.a.experts;
  const std::vector<LayerSet> sets = LayerSets(b.a, {block, Unit::kExpert, 0});
  Values inputs = {x, b.Op(scope, "Reshape", {logits, b.graph.Ints({-1, e.count})})};
  Values zeros;
  std::optional<Grid> grid;
  for (const LayerSet& set : sets) {
    const std::string own =
        scope + (set.role == LayerSet::kGateUp ? "/experts/gate_up_proj" : "/experts/down_proj");
    const StoredMatrix matrix = b.Store(own, set, e.count);
    grid = matrix.grid;
    inputs.push_back(matrix.weights);
    if (grid) inputs.push_back(matrix.scales);
    inputs.push_back(
        b.graph.Weight(WeightName(own) + ".bias", b.type, {e.count, set.outputs()}, {}));
    if (!matrix.zeros.empty()) zeros.push_back(matrix.zeros);
  }

  Attributes attributes = {{"k", e.active},
                           {"normalize_routing_weights", 1},
                           {"activation_type", "swiglu"},
                           {"activation_alpha", 1.0F},
                           {"activation_beta", 0.0F},
                           // The rows of gate and up take turns.
                           {"swiglu_fusion", 1}};
  // Elsewhere that goes without saying.
  if (!b.provider.has_fused_ops)
    attributes["swiglu_limit"] = std::numeric_limits<float>::infinity();
  if (!grid) return b.Op(scope, "MoE", inputs, attributes);

  attributes["expert_weight_bits"] = grid->bits;
  attributes["block_size"] = grid->group_size;
  // CUDA then brings the codes into its own order as it loads them.
  if (b.provider.name == "cuda") attributes["weights_prepacked"] = 0;
  if (!zeros.empty()) inputs.insert(inputs.end(), {"", "", "", zeros[0], zeros[1]});
  return b.Op(scope, "QMoE", inputs, attributes);
}

}  // namespace

Value Mlp(const Builder& b, const std::string& scope, const LayerSet& gate_up, const LayerSet& down,
          const Value& x) {
  const std::string first = scope + "/gate_up_proj";
  const Values halves = b.Split(first, b.Linear(first, gate_up, x), {down.inputs, down.inputs});
  const Value gate = b.a.activation == Activation::kGelu
                         ? b.Op(scope + "/act_fn", "Gelu", {halves[0]}, {{"approximate", "tanh"}})
                         : b.Silu(scope + "/act_fn", halves[0]);
  return b.Linear(scope + "/down_proj", down, b.Op(scope, "Mul", {gate, halves[1]}));
}

Value Mixture(const Builder& b, const std::string& scope, int64_t block, const Value& x) {
  const LayerSet gates = GateLayers(b.a, {block, Unit::kExperts});
  const auto steer = [&](const char* name, int layer) {
    return b.Linear(scope + name, {.layers = {gates.layers[layer]}, .inputs = gates.inputs}, x);
  };
  const Value logits = steer("/router", 0);
  Value routed = RoutedExperts(b, scope, block, x, logits);
  if (!b.a.experts.renormalize) {
    const Values top =
        b.graph.Op(scope, "TopK", 2,
                   {b.Op(scope, "Softmax", {logits}), b.graph.Ints({b.a.experts.active})}, {});
    routed = b.Op(scope, "Mul", {routed, b.Op(scope, "ReduceSum", {top[0], b.graph.Ints({-1})})});
  }
  if (b.a.experts.shared_width == 0) return routed;

  const std::vector<LayerSet> sets = LayerSets(b.a, {block, Unit::kExpert, b.a.experts.count});
  const Value shared = Mlp(b, scope + "/shared_expert", sets[0], sets[1], x);
  const Value gate = b.Op(scope, "Sigmoid", {steer("/shared_expert_gate", 1)});
  if (b.provider.has_gated_add) return b.Op(scope, "GatedAdd", {routed, shared, gate});
  return b.Op(scope, "Add", {routed, b.Op(scope, "Mul", {shared, gate})});
}

}  // namespace quarry::onnx_export
