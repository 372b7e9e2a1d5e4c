#include "stages/formats/onnx/decoder.h"

#include <format>

#include "stages/formats/onnx/mixers.h"
#include "stages/formats/onnx/mlps.h"
#include "stages/formats/onnx/positions.h"
#include "stages/messages.h"

namespace quarry::onnx_export {
namespace {

constexpr const char* kHeadScope = "/lm_head";
// What enters the first block.
constexpr const char* kEmbedded = "/model/embedded";

Shape Rows(int64_t width) { return {kBatch, kSequence, width}; }

LayerSet Head(const Architecture& a) { return LayerSets(a, {.span = Unit::kHead}).front(); }

// One half of a block: a norm, `body`, and a norm on its result if the model has one.
template <typename Body>
void AddHalf(const Builder& b, const std::string& scope, const LayerSet& first,
             const LayerSet& last, Stream& stream, const Body& body) {
  const auto own = [&](const std::string& norm) {
    return std::format("{}/{}", scope, fs::path(norm).stem().extension().string().substr(1));
  };
  stream.branch = body(b.Enter(own(first.norm_before), first.norm_before, stream));
  if (!last.norm_after.empty()) {
    const Value wide = b.Cast(own(last.norm_after), stream.branch, b.type, b.residual_type);
    stream.branch = b.Norm(own(last.norm_after), last.norm_after, wide, b.residual_type);
  }
  // The next unit is described apart, and must know the name whatever the layers' schemes.
  stream.branch = b.graph.Rename(stream.branch, own(first.norm_before) + "/branch");
}

Stream AddUnit(const Builder& b, const Unit& unit, Stream stream) {
  const std::string scope = std::format("/model/layers.{}", LayerNumber(b.a, unit.block));
  const bool experts = unit.span == Unit::kExperts;
  const std::vector<LayerSet> sets =
      LayerSets(b.a, experts ? Unit{unit.block, Unit::kExpert} : unit);
  AddHalf(b, scope, sets[0], sets[1], stream, [&](const Value& x) {
    if (experts) return Mixture(b, scope + "/moe", unit.block, x);
    if (b.a.mixing[unit.block] == Mixing::kDelta)
      return DeltaNet(b, scope + "/linear_attn", unit.block, x);
    return Attention(b, scope + "/attn", unit.block, x);
  });
  if (unit.span == Unit::kBlock) {
    AddHalf(b, scope, sets[2], sets[3], stream,
            [&](const Value& x) { return Mlp(b, scope + "/mlp", sets[2], sets[3], x); });
  }
  return stream;
}

// The names of what the unit before this one leaves. They depend on no unit before that.
Stream Entering(const Builder& b, const Unit& unit) {
  const std::vector<Unit> units = MainUnits(b.a);
  const auto own = std::ranges::find(units, unit);
  if (own == units.begin()) return {kEmbedded};
  Graph discarded;
  const LayerGrids none;
  return AddUnit({discarded, b.a, b.settings, none}, own[-1],
                 {kEmbedded, own - 1 == units.begin() ? "" : "unknown"});
}

Value LookUp(const Builder& b, const std::string& scope) {
  const Architecture& a = b.a;
  const Value ids = b.graph.Input("input_ids", kInt64, {kBatch, kSequence});
  // Only the CPU is known to look up 8-bit codes.
  const std::optional<Grid> head = b.GridOf(Head(a));
  if (!b.settings.shared_embeddings() || (head && head->bits == 8 && !b.provider.is_cpu())) {
    // On a CPU, a 16-bit source's table is as exact in its own type, at half the size.
    const Type stored =
        b.provider.is_cpu() ? static_cast<Type>(b.settings.embedding_type()) : b.type;
    const Value table =
        b.Tensor("model.embed_tokens.weight", a.embedding(), stored, {a.vocabulary, a.width});
    return b.Cast(scope, b.Op(scope, "Gather", {table, ids}), stored, b.type);
  }
  const auto [weights, scales, zeros, grid] = b.Store(kHeadScope, Head(a));
  if (!grid) return b.Op(scope, "Gather", {b.Op(scope, "Transpose", {weights}), ids});
  const Value rows =
      b.Op(scope, "Reshape", {weights, b.graph.Ints({a.vocabulary, a.width * grid->bits / 8})});
  return b.Op(scope, "GatherBlockQuantized", {rows, ids, scales, zeros},
              {{"bits", grid->bits},
               {"block_size", grid->group_size},
               {"gather_axis", 0},
               {"quantize_axis", 1}});
}

// Gives the normalized hidden states.
Value Leave(const Builder& b, int64_t blocks, const std::string& norm, Stream stream) {
  return b.Enter(std::format("/model/layers.{}/final_norm_layernorm", blocks), norm, stream);
}

void AddLogits(const Builder& b, const Value& hidden) {
  Value logits = b.Linear(kHeadScope, Head(b.a), hidden);
  if (b.a.logit_cap > 0) {
    const Value cap = b.graph.Float(b.type, b.a.logit_cap);
    logits = b.Op(kHeadScope, "Mul",
                  {b.Op(kHeadScope, "Tanh", {b.Op(kHeadScope, "Div", {logits, cap})}), cap});
  }
  // The runtime samples from no bf16.
  const Type type = b.type == kBf16 ? kFp32 : b.type;
  b.graph.Output(b.Cast(kHeadScope, logits, b.type, type), "logits", type, Rows(b.a.vocabulary));
}

void AddEnds(const Builder& b) {
  const Architecture& a = b.a;
  const std::string scope = "/model/embed_tokens";
  Value x = b.settings.embeddings() ? LookUp(b, scope)
                                    : b.graph.Input("inputs_embeds", b.type, Rows(a.width));
  x = b.Cast(scope, x, b.type, b.residual_type);
  if (b.settings.embeddings() && a.embedding_gain != 1) {
    x = b.Op(scope, "Mul", {x, b.graph.Float(b.residual_type, a.embedding_gain)});
  }
  b.graph.Rename(x == "inputs_embeds" ? b.Op(scope, "Identity", {x}) : x, kEmbedded);
  AddPositions(b, {a.mixing.begin(), a.mixing.begin() + a.blocks});

  const Value hidden = Leave(b, a.blocks, a.final_norm(), Entering(b, {.span = Unit::kHead}));
  if (b.settings.head()) AddLogits(b, hidden);
  if (b.settings.hidden_states()) b.graph.Output(hidden, "hidden_states", b.type, Rows(a.width));
}

}  // namespace

Graph DescribeUnit(const proto::ExportOnnxTask& task) {
  const Architecture architecture = ArchitectureFromJson(task.weights().architecture());
  const Unit unit = FromMessage(task.unit());
  Graph graph;
  const Builder b(graph, architecture, task.settings(), task.layers());
  if (unit.span == Unit::kHead) {
    AddEnds(b);
  } else {
    AddUnit(b, unit, Entering(b, unit));
  }
  return graph;
}

Graph DescribeMtp(const proto::ExportOnnxTask& task, const onnx::GraphProto& ends) {
  const Architecture a = ArchitectureFromJson(task.weights().architecture());
  Graph graph(kMtpDataFile);
  graph.ShareWith(ends);
  const Builder b(graph, a, task.settings(), task.layers());
  const std::string scope = "/model/mtp";

  const Values both = {b.Norm(scope + "/pre_fc_norm_embedding", kMtpEmbeddingNorm,
                              LookUp(b, scope + "/embed_tokens"), b.type),
                       b.Norm(scope + "/pre_fc_norm_hidden", kMtpHiddenNorm,
                              graph.Input("hidden_states", b.type, Rows(a.width)), b.type)};
  AddPositions(b, {Mixing::kFull});
  const LayerSet join{.layers = {{fs::path(kMtpJoin).stem(), a.width}}, .inputs = 2 * a.width};
  Stream stream{b.Linear(scope + "/fc", join, b.Op(scope + "/fc", "Concat", both, {{"axis", -1}}))};
  for (const Unit& unit : MtpUnits(a)) stream = AddUnit(b, unit, stream);

  const Value hidden = Leave(b, 1, kMtpFinalNorm, stream);
  AddLogits(b, hidden);
  graph.Output(hidden, "hidden_states_out", b.type, Rows(a.width));
  return graph;
}

}  // namespace quarry::onnx_export
