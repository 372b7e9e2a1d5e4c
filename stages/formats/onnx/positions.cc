#include "stages/formats/onnx/positions.h"

namespace quarry::onnx_export {
namespace {

constexpr const char* kMask = "attention_mask";
constexpr const char* kPositions = "position_ids";
constexpr const char* kShiftedPositions = "/model/position_ids/shifted";
constexpr const char* kScope = "/model/attention_mask";

const Rope& RopeOf(const Builder& b, Mixing kind) {
  return kind == Mixing::kWindowed ? b.a.window_rope : b.a.rope;
}

bool HasAxes(const Builder& b) { return !b.settings.mrope_sections().empty(); }

Type TableType(const Builder& b) { return HasAxes(b) ? kFp32 : b.type; }

Values AddTables(const Builder& b, const Values& names, const std::vector<RopeTable>& tables) {
  std::vector<int64_t> dims = {0, std::ssize(tables.front().frequencies)};
  for (const RopeTable& table : tables) dims[0] += table.positions;
  return {
      b.graph.Weight(names[0], TableType(b), dims, {.kind = Content::kCosines, .tables = tables}),
      b.graph.Weight(names[1], TableType(b), dims, {.kind = Content::kSines, .tables = tables})};
}

onnx::GraphProto Branch(const Builder& b, const std::string& name, const RopeTable& table) {
  Graph branch;
  for (const Value& own : AddTables(b, {"cos_cache_" + name, "sin_cache_" + name}, {table})) {
    branch.Output(branch.Op("/model/rope/" + name, "Identity", {own}), own + "/chosen",
                  TableType(b), {"positions", std::ssize(table.frequencies)});
  }
  onnx::GraphProto message = branch.message();
  message.set_name(name);
  return message;
}

void AddRope(const Builder& b, Mixing kind, const Value& total) {
  const Rope& rope = RopeOf(b, kind);
  const Values names = RopeTables(b, kind);
  if (!HasTwoRopes(b.a, b.settings)) {
    AddTables(b, names, {{rope.frequencies, rope.gain, b.settings.context()}});
    return;
  }
  const std::string scope = "/model/rope";
  const RopeTable small{rope.frequencies, rope.gain, rope.short_tokens};
  const RopeTable large{rope.long_frequencies, rope.gain, b.settings.context()};
  const Value limit = b.graph.Int(rope.short_tokens);
  if (b.provider.has_if) {
    const Values chosen = b.graph.Op(
        scope, "If", 2, {b.Op(scope, "Greater", {total, limit})},
        {{"then_branch", Branch(b, "large", large)}, {"else_branch", Branch(b, "small", small)}});
    for (const int i : {0, 1}) b.graph.Rename(chosen[i], names[i]);
    return;
  }
  // Attention that turns by itself learns of the second table from the provider's options.
  AddTables(b, names, {small, large});
  if (!b.settings.takes_positions()) return;
  const Value is_long = b.Op(scope, "GreaterOrEqual",
                             {b.Op(scope, "ReduceMax", {kPositions}, {{"keepdims", 0}}), limit});
  const Value shift =
      b.Op(scope, "Mul", {b.Cast(scope, is_long, onnx::TensorProto::BOOL, kInt64), limit});
  b.graph.Rename(b.Op(scope, "Add", {kPositions, shift}), kShiftedPositions);
}

void AddScoreBias(const Builder& b, Mixing kind, const Value& total) {
  Graph& g = b.graph;
  const Value fresh = b.Op(kScope, "Gather", {b.Op(kScope, "Shape", {kPositions}), g.Int(-1)});
  const Value keys = b.Op(kScope, "Range", {g.Int(0), total, g.Int(1)});
  const Value queries =
      b.Op(kScope, "Range", {b.Op(kScope, "Sub", {total, fresh}), total, g.Int(1)});
  const Value distance =
      b.Op(kScope, "Sub", {b.Op(kScope, "Unsqueeze", {queries, g.Ints({1})}), keys});
  Value seen = b.Op(kScope, "Less", {g.Int(-1), distance});
  if (kind == Mixing::kWindowed) {
    seen = b.Op(kScope, "And", {seen, b.Op(kScope, "Less", {distance, g.Int(b.a.window)})});
  }
  const Value real = b.Cast(kScope, b.Op(kScope, "Unsqueeze", {kMask, g.Ints({1, 2})}), kInt64,
                            onnx::TensorProto::BOOL);
  g.Rename(b.Op(kScope, "Where",
                {b.Op(kScope, "And", {seen, real}), g.Float(b.type, 0),
                 g.Float(b.type, b.type == kFp16 ? -3e4F : -1e30F)}),
           ScoreBias(kind));
}

// Each pair of channels takes its row of `table` by its own axis: [batch, sequence, 1, pairs].
Value LookUpByAxes(const Builder& b, const std::string& scope, const Value& table) {
  const auto rows = [&](int axis) {
    return b.Op(scope, "Gather", {table, b.Op(scope, "Gather", {kPositions, b.graph.Int(axis)})});
  };
  Value mixed = rows(0);
  for (const int axis : {1, 2}) {
    std::vector<bool> follows(b.a.rope.frequencies.size());
    for (size_t i = axis; i < follows.size(); i += 3)
      follows[i] = i / 3 < b.settings.mrope_sections(axis);
    mixed = b.Op(scope, "Where", {b.graph.Bools(follows), rows(axis), mixed});
  }
  return b.Op(scope, "Unsqueeze", {mixed, b.graph.Ints({2})});
}

Value RotatePlainly(const Builder& b, const std::string& scope, const Values& tables,
                    const Value& x, int64_t heads) {
  const int64_t pairs = std::ssize(b.a.rope.frequencies);
  std::vector<int64_t> widths = {pairs, pairs};
  if (b.a.head_width > 2 * pairs) widths.push_back(b.a.head_width - 2 * pairs);
  Values parts = b.Split(scope, b.Reshape(scope, x, {heads, b.a.head_width}), widths);
  const Value cos = LookUpByAxes(b, scope, tables[0]);
  const Value sin = LookUpByAxes(b, scope, tables[1]);
  const auto times = [&](int part, const Value& factor) {
    return b.Op(scope, "Mul", {parts[part], factor});
  };
  const Value first = b.Op(scope, "Sub", {times(0, cos), times(1, sin)});
  parts[1] = b.Op(scope, "Add", {times(1, cos), times(0, sin)});
  parts[0] = first;
  return b.Reshape(scope, b.Op(scope, "Concat", parts, {{"axis", -1}}), {heads * b.a.head_width});
}

}  // namespace

Value ScoreBias(Mixing kind) {
  return std::string(kScope) + (kind == Mixing::kWindowed ? "/window_bias" : "/bias");
}

Values RopeTables(const Builder& b, Mixing kind) {
  const Rope& rope = RopeOf(b, kind);
  const bool own = rope.frequencies != b.a.rope.frequencies || rope.gain != b.a.rope.gain;
  return own ? Values{"cos_cache_local", "sin_cache_local"} : Values{"cos_cache", "sin_cache"};
}

void AddPositions(const Builder& b, const std::set<Mixing>& kinds) {
  Graph& g = b.graph;
  g.Input(kMask, kInt64, {kBatch, "total_sequence_length"});
  if (b.settings.takes_positions()) {
    g.Input(kPositions, kInt64,
            HasAxes(b) ? Shape{3, kBatch, kSequence} : Shape{kBatch, kSequence});
  }
  const Value total = b.Op(kScope, "Gather", {b.Op(kScope, "Shape", {kMask}), g.Int(1)});
  if (b.settings.grouped_attention()) {
    const Value lengths = b.Op(kScope, "ReduceSum", {kMask, g.Ints({1})}, {{"keepdims", 0}});
    g.Rename(b.Cast(kScope, b.Op(kScope, "Sub", {lengths, g.Ints({1})}), kInt64, kInt32),
             kLastPositions);
    g.Rename(b.Cast(kScope, total, kInt64, kInt32), kTotalLength);
  }
  std::set<Values> tables;
  for (const Mixing kind : kinds) {
    if (kind == Mixing::kDelta) continue;
    if (tables.insert(RopeTables(b, kind)).second) AddRope(b, kind, total);
    if (!b.settings.grouped_attention()) AddScoreBias(b, kind, total);
  }
}

Value Rotate(const Builder& b, const std::string& scope, Mixing kind, const Value& x,
             int64_t heads) {
  const Values tables = RopeTables(b, kind);
  const Value positions =
      HasTwoRopes(b.a, b.settings) && !b.provider.has_if ? kShiftedPositions : kPositions;
  Attributes attributes = {{"num_heads", heads},
                           {"rotary_embedding_dim", 2 * std::ssize(RopeOf(b, kind).frequencies)}};
  if (!HasAxes(b))
    return b.Op(scope, "RotaryEmbedding", {x, positions, tables[0], tables[1]}, attributes);

  const auto& sections = b.settings.mrope_sections();
  attributes["mrope_section"] = std::vector<int64_t>(sections.begin(), sections.end());
  // The axes take turns.
  attributes["mrope_layout"] = 1;
  const Value wide = b.Cast(scope, x, b.type, kFp32);
  const Value turned =
      b.provider.has_fused_ops
          ? b.Op(scope, "MRotaryEmbedding", {wide, positions, tables[0], tables[1]}, attributes)
          : RotatePlainly(b, scope, tables, wide, heads);
  return b.Cast(scope, turned, kFp32, b.type);
}

}  // namespace quarry::onnx_export
