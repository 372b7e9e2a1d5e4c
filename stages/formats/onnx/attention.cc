#include <cmath>
#include <format>

#include "stages/formats/onnx/mixers.h"
#include "stages/formats/onnx/positions.h"

namespace quarry::onnx_export {
namespace {

// The keys and values of earlier tokens.
class Cache {
 public:
  Cache(const Builder& b, int64_t block) : b_(b), layer_(LayerNumber(b.a, block)) {}

  // `kind` is "key" or "value".
  Value Past(const char* kind) const {
    return b_.graph.Input(std::format("past_key_values.{}.{}", layer_, kind), b_.type,
                          Dims("past_sequence_length"));
  }
  Value Present(const char* kind, const Value& all) const {
    return b_.graph.Output(all, std::format("present.{}.{}", layer_, kind), b_.type,
                           Dims("total_sequence_length"));
  }

 private:
  Shape Dims(const char* length) const { return {kBatch, b_.a.kv_heads, length, b_.a.head_width}; }

  const Builder& b_;
  int64_t layer_;
};

float ScoreScale(const Architecture& a) {
  return a.query_gain / std::sqrt(static_cast<float>(a.head_width));
}

// `qkv` are three values, or the first has all. Attention applies the `norms`, if there are any.
Value AttendGrouped(const Builder& b, const std::string& scope, int64_t block, Values inputs,
                    const Values& norms) {
  const Architecture& a = b.a;
  const Cache cache(b, block);
  const bool turns = !b.settings.takes_positions();
  Attributes attributes = {
      {"num_heads", a.heads},
      {"kv_num_heads", a.kv_heads},
      {"scale", ScoreScale(a)},
      {"local_window_size", a.mixing[block] == Mixing::kWindowed ? a.window : -1},
      {"do_rotary", turns ? 1 : 0}};
  inputs.insert(inputs.end(),
                {cache.Past("key"), cache.Past("value"), kLastPositions, kTotalLength});
  if (turns) std::ranges::copy(RopeTables(b, a.mixing[block]), std::back_inserter(inputs));
  if (!norms.empty()) {
    constexpr size_t kNormsAt = 14;
    inputs.resize(kNormsAt);
    inputs.insert(inputs.end(), norms.begin(), norms.end());
    attributes["qk_norm_epsilon"] = a.norm_epsilon;
  }
  const Values outputs = b.graph.Op(scope, "GroupQueryAttention", 3, inputs, attributes);
  cache.Present("key", outputs[1]);
  cache.Present("value", outputs[2]);
  return outputs[0];
}

// With a copy of its key and value head for each query head.
Value AttendUngrouped(const Builder& b, const std::string& scope, int64_t block,
                      const Values& qkv) {
  const Architecture& a = b.a;
  const Cache cache(b, block);
  std::vector<int64_t> owners(a.heads);
  for (int64_t head = 0; head < a.heads; ++head) owners[head] = head * a.kv_heads / a.heads;
  const auto swap = [&](const Value& x) {
    return b.Op(scope, "Transpose", {x}, {{"perm", std::vector<int64_t>{0, 2, 1, 3}}});
  };
  const auto all = [&](const char* kind, const Value& x) {
    const Value fresh = swap(b.Reshape(scope, x, {a.kv_heads, a.head_width}));
    const Value kept =
        cache.Present(kind, b.Op(scope, "Concat", {cache.Past(kind), fresh}, {{"axis", 2}}));
    const Value copies = b.Op(scope, "Gather", {kept, b.graph.Ints(owners)}, {{"axis", 1}});
    return b.Reshape(scope, swap(copies), {a.heads * a.head_width});
  };
  return b.Op(
      scope, "MultiHeadAttention",
      {qkv[0], all("key", qkv[1]), all("value", qkv[2]), "", "", ScoreBias(a.mixing[block])},
      {{"num_heads", a.heads}, {"scale", ScoreScale(a)}});
}

}  // namespace

Value Attention(const Builder& b, const std::string& scope, int64_t block, const Value& x) {
  const Architecture& a = b.a;
  const std::vector<LayerSet> sets = LayerSets(a, {block, Unit::kMixer});
  const int64_t kv = a.kv_heads * a.head_width;
  const bool turns = b.settings.takes_positions();

  Values qkv = {b.Linear(scope + "/qkv_proj", sets[0], x), "", ""};
  if (turns || a.qk_norm)
    qkv = b.Split(scope + "/qkv_proj", qkv[0], {sets[0].outputs() - 2 * kv, kv, kv});
  Value gate;
  if (a.gated_attention) {
    const Values parts = b.Deal(scope + "/q_gate", qkv[0], a.heads, {a.head_width, a.head_width});
    qkv[0] = parts[0];
    gate = parts[1];
  }

  Values norms;
  for (const int i : {0, 1}) {
    const std::string own = scope + (i == 0 ? "/q" : "/k");
    const int64_t heads = i == 0 ? a.heads : a.kv_heads;
    if (a.qk_norm) {
      const Value factors =
          b.Factors(own + "_norm", BlockPrefix(a, block) + (i == 0 ? kQueryNorm : kKeyNorm),
                    a.head_width, b.type);
      if (b.provider.norms_in_attention && !turns) {
        norms.push_back(factors);
      } else {
        qkv[i] = b.HeadNorm(own + "_norm", qkv[i], factors, heads, a.head_width, a.norm_epsilon);
      }
    }
    if (turns) qkv[i] = Rotate(b, own + "_rotary", a.mixing[block], qkv[i], heads);
  }

  Value y = b.settings.grouped_attention() ? AttendGrouped(b, scope, block, qkv, norms)
                                           : AttendUngrouped(b, scope, block, qkv);
  if (a.gated_attention)
    y = b.Op(scope + "/gate", "Mul", {y, b.Op(scope + "/gate", "Sigmoid", {gate})});
  return b.Linear(scope + "/o_proj", sets[1], y);
}

}  // namespace quarry::onnx_export
