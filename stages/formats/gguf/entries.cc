#include "stages/formats/gguf/entries.h"

#include <cmath>
#include <format>
#include <map>

namespace quarry::gguf {
namespace {

using table::Entry;

// llama.cpp's Gemma has a fixed scale of attention, so the queries' norm makes up the difference.
float QueryGain(const Architecture& a) {
  constexpr int64_t kBlocksOf27b = 62;
  if (!a.sandwich_norms || a.blocks != kBlocksOf27b) return a.query_gain;
  const int64_t assumed = a.width / a.heads;
  return a.query_gain * std::sqrt(static_cast<float>(assumed) / static_cast<float>(a.head_width));
}

class BlockEntries {
 public:
  BlockEntries(const std::string& family, const Architecture& a, const Unit& unit)
      : a_(a),
        unit_(unit),
        turns_neighbours_(ArchitectureName(family) == "llama"),
        source_(BlockPrefix(a, unit.block)),
        sets_(LayerSets(a, unit)),
        gates_(GateLayers(a, unit)) {}

  std::vector<Entry> List() && {
    if (unit_.span != Unit::kExperts) {
      AddNorm("attn_norm", sets_[0].norm_before, a_.width);
      a_.mixing[unit_.block] == Mixing::kDelta ? AddDeltaNet() : AddAttention();
      AddNorm("post_attention_norm", sets_[1].norm_after, a_.width);
      if (unit_.block == a_.blocks) AddMtp();
    }
    if (unit_.span == Unit::kMixer) return std::move(entries_);
    const bool is_hybrid = a_.delta.key_heads > 0;
    AddNorm(is_hybrid ? "post_attention_norm" : "ffn_norm", sets_[sets_.size() - 2].norm_before,
            a_.width);
    unit_.span == Unit::kExperts ? AddExperts() : AddMlp(2, "");
    AddNorm("post_ffw_norm", sets_.back().norm_after, a_.width);
    return std::move(entries_);
  }

 private:
  Entry& Add(Entry entry) {
    entry.name = std::format("blk.{}.{}", unit_.block, entry.name);
    return entries_.emplace_back(std::move(entry));
  }

  void AddNorm(const std::string& name, const std::string& tensor, int64_t size) {
    if (!tensor.empty()) Add(table::Norm(name + ".weight", tensor, size, a_));
  }

  // With its bias, and its rows in this order if there is one.
  Entry& AddLayer(const std::string& name, const LayerSet& set, size_t index,
                  const std::vector<Entry::Run>& order = {}) {
    const auto layer = std::span(set.layers).subspan(index, 1);
    if (set.bias) Reorder(Add(table::Biases(name + ".bias", layer)), order);
    const Entry::Kind kind = set.role == LayerSet::kGates ? Entry::kGates : Entry::kMatrix;
    return Reorder(Add(table::Weights(name + ".weight", layer, set.inputs, kind)), order);
  }

  static Entry& Reorder(Entry& entry, const std::vector<Entry::Run>& order) {
    if (order.empty()) return entry;
    entry.runs = order;
    entry.shape[0] = 0;
    for (const Entry::Run& run : order) entry.shape[0] += run.count;
    return entry;
  }

  // The source turns channel j of a head with j + width / 2; llama.cpp's Llama turns neighbours.
  std::vector<Entry::Run> Paired(int64_t heads) const {
    std::vector<Entry::Run> order;
    for (int64_t row = 0; turns_neighbours_ && row < heads * a_.head_width; ++row) {
      const int64_t channel = row % a_.head_width;
      order.push_back({0, row - channel + channel % 2 * (a_.head_width / 2) + channel / 2, 1});
    }
    return order;
  }

  void AddAttention() {
    if (a_.joined_layers) {
      AddLayer("attn_qkv", sets_[0], 0);
    } else {
      AddLayer("attn_q", sets_[0], 0, Paired(a_.heads));
      AddLayer("attn_k", sets_[0], 1, Paired(a_.kv_heads));
      AddLayer("attn_v", sets_[0], 2);
    }
    AddLayer("attn_output", sets_[1], 0);
    if (!a_.qk_norm) return;
    AddNorm("attn_q_norm", source_ + kQueryNorm, a_.head_width);
    entries_.back().gain = QueryGain(a_);
    AddNorm("attn_k_norm", source_ + kKeyNorm, a_.head_width);
  }

  // The source has the value heads of one key head together. llama.cpp's Qwen3.5 has the first of
  // each, then the second of each, and so on.
  std::vector<int64_t> ValueHeads() const {
    const DeltaShape& d = a_.delta;
    std::vector<int64_t> heads;
    for (int64_t head = 0; MovesValueHeads(a_) && head < d.value_heads; ++head) {
      heads.push_back(head % d.key_heads * (d.value_heads / d.key_heads) + head / d.key_heads);
    }
    return heads;
  }

  // For value heads of `size` rows that follow `before` others.
  std::vector<Entry::Run> ByValueHeads(int64_t size, int64_t before = 0) const {
    std::vector<Entry::Run> order;
    for (const int64_t head : ValueHeads()) order.push_back({0, before + head * size, size});
    if (!order.empty()) order.insert(order.begin(), {0, 0, before});
    return order;
  }

  // Of the queries, keys, values and gates that the source has for each key head in turn.
  std::vector<Entry::Run> ByKinds(size_t first, size_t end) const {
    const DeltaShape& d = a_.delta;
    const int64_t values = d.values() / d.key_heads;
    const std::array starts = {int64_t{0}, d.key_width, 2 * d.key_width, 2 * d.key_width + values,
                               2 * (d.key_width + values)};
    std::vector<Entry::Run> order;
    for (size_t kind = first; kind < end; ++kind) {
      for (int64_t head = 0; head < d.key_heads; ++head) {
        order.push_back({0, head * starts.back() + starts[kind], starts[kind + 1] - starts[kind]});
      }
    }
    return order;
  }

  void AddDeltaNet() {
    const DeltaShape& d = a_.delta;
    const std::vector<Entry::Run> channels = ByValueHeads(d.value_width, 2 * d.keys());
    const std::vector<Entry::Run> heads = ByValueHeads(1);
    if (d.interleaved) {
      AddLayer("attn_qkv", sets_[0], 0, ByKinds(0, 3));
      AddLayer("attn_gate", sets_[0], 0, ByKinds(3, 4));
      AddLayer("ssm_ba", gates_, 0);
    } else {
      AddLayer("attn_qkv", sets_[0], 0, channels);
      AddLayer("attn_gate", sets_[0], 1, ByValueHeads(d.value_width));
      AddLayer("ssm_beta", gates_, 0, heads);
      AddLayer("ssm_alpha", gates_, 1, heads);
    }
    Reorder(Add(table::Whole("ssm_conv1d.weight", source_ + kDeltaConvolution,
                             {2 * d.keys() + d.values(), d.taps})),
            channels);
    Reorder(Add(table::Whole("ssm_dt.bias", source_ + kDeltaBiases, {d.value_heads})), heads);
    Reorder(Add(table::Whole("ssm_a", source_ + kDeltaLogRates, {d.value_heads})), heads).is_rate =
        true;
    Add(table::Whole("ssm_norm.weight", source_ + kDeltaNorm, {d.value_width}));
    AddLayer("ssm_out", sets_[1], 0).columns = ValueHeads();
  }

  void AddMlp(size_t set, const std::string& suffix) {
    if (!a_.joined_layers) AddLayer("ffn_gate" + suffix, sets_[set], 0);
    AddLayer("ffn_up" + suffix, sets_[set], a_.joined_layers ? 0 : 1);
    AddLayer("ffn_down" + suffix, sets_[set + 1], 0);
  }

  void AddExperts() {
    const int64_t count = a_.experts.count;
    const auto stack = [&](const char* name, int64_t set, size_t index) {
      std::vector<Layer> layers;
      layers.reserve(count);
      for (int64_t expert = 0; expert < count; ++expert)
        layers.push_back(sets_[2 * expert + set].layers[index]);
      Add(table::Weights(name, layers, sets_[set].inputs)).shape = {count, layers[0].outputs,
                                                                    sets_[set].inputs};
    };
    AddLayer("ffn_gate_inp", gates_, 0);
    stack("ffn_gate_exps.weight", 0, 0);
    stack("ffn_up_exps.weight", 0, 1);
    stack("ffn_down_exps.weight", 1, 0);
    if (a_.experts.shared_width == 0) return;
    Entry& gate = AddLayer("ffn_gate_inp_shexp", gates_, 1);
    gate.shape = {a_.width};
    gate.runs = {{0, 0, a_.width}};
    AddMlp(2 * count, "_shexp");
  }

  void AddMtp() {
    Add(table::Whole("nextn.eh_proj.weight", kMtpJoin, {a_.width, 2 * a_.width})).kind =
        Entry::kMatrix;
    AddNorm("nextn.enorm", kMtpEmbeddingNorm, a_.width);
    AddNorm("nextn.hnorm", kMtpHiddenNorm, a_.width);
    AddNorm("nextn.shared_head_norm", kMtpFinalNorm, a_.width);
  }

  const Architecture& a_;
  Unit unit_;
  bool turns_neighbours_;
  // The block's prefix there.
  std::string source_;
  std::vector<LayerSet> sets_;
  LayerSet gates_;
  std::vector<Entry> entries_;
};

}  // namespace

std::string ArchitectureName(const std::string& family) {
  static const std::map<std::string, std::string> kNames = {
      {"mistral", "llama"},        {"mixtral", "llama"},       {"qwen3_moe", "qwen3moe"},
      {"qwen3_next", "qwen3next"}, {"qwen3_5_text", "qwen35"}, {"qwen3_5_moe_text", "qwen35moe"},
      {"gemma3_text", "gemma3"}};
  return kNames.contains(family) ? kNames.at(family) : family;
}

std::vector<Entry> ListEntries(const std::string& family, const Architecture& a, const Unit& unit) {
  if (unit.span != Unit::kHead) return BlockEntries(family, a, unit).List();
  std::vector<Entry> entries = {table::Embedding("token_embd.weight", a),
                                table::Norm("output_norm.weight", a.final_norm(), a.width, a)};
  if (!a.tied) entries.push_back(table::Head("output.weight", a));
  return entries;
}

bool MovesValueHeads(const Architecture& a) {
  return !a.delta.interleaved && a.delta.value_heads > a.delta.key_heads;
}

}  // namespace quarry::gguf
