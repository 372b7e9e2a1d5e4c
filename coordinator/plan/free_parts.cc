#include "coordinator/plan/free_parts.h"

#include <algorithm>
#include <format>
#include <ranges>
#include <set>

#include "coordinator/plan/layer_rules.h"

namespace quarry {
namespace {

std::string NameOf(const Unit& unit, const LayerSet& set) {
  if (set.routed) return "experts";
  const std::string shared = unit.span == Unit::kExperts ? "shared_" : "";
  switch (set.role) {
    case LayerSet::kIntoMixer:
      return "qkv";
    case LayerSet::kOutOfMixer:
      return "out";
    case LayerSet::kGateUp:
      return shared + "gate_up";
    case LayerSet::kDown:
      return shared + "down";
    default:
      return "head";
  }
}

// "model.layers.3.self_attn.[qkv]*", "model.layers.3.mlp.experts.*".
std::string GlobOf(const LayerSet& set) {
  const std::string& first = set.layers.front().name;
  if (set.routed) return first.substr(0, first.rfind('.', first.rfind('.') - 1)) + ".*";
  if (set.layers.size() == 1) return first;
  const auto fork = std::ranges::mismatch(first, set.layers.back().name).in1 - first.begin();
  std::string letters;
  for (const Layer& layer : set.layers) letters += layer.name[fork];
  return std::format("{}[{}]*", first.substr(0, fork), letters);
}

}  // namespace

std::vector<FreePart> FindFreeParts(const OutputSpec& output, const Architecture& architecture) {
  std::set<std::string_view> ruled;
  for (const proto::PlannedLayer& layer : output.planned.layers()) {
    if (!layer.reason().empty()) ruled.insert(layer.name());
  }
  const auto is_free = [&](const LayerSet& set) {
    return std::ranges::all_of(set.layers, [&](const Layer& layer) {
      return output.grids.contains(layer.name) && !ruled.contains(layer.name);
    });
  };
  std::vector<FreePart> parts;
  for (const Unit& unit : AllUnits(architecture)) {
    const std::vector<LayerSet> sets = LayerSets(architecture, unit);
    for (const auto fused : sets | std::views::chunk_by(AreFused)) {
      if (!std::ranges::all_of(fused, is_free)) continue;
      proto::Choice& choice = parts.emplace_back(unit, fused.front()).choice;
      choice.set_layers(GlobOf(fused.front()));
      choice.set_block(unit.block);
      choice.set_part(NameOf(unit, fused.front()));
      for (const LayerSet& set : fused) choice.set_weights(choice.weights() + set.weights());
    }
  }
  return parts;
}

}  // namespace quarry
