#include "coordinator/plan/layer_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "stages/messages.h"

namespace quarry {
namespace {

constexpr std::array kSchemes = {Scheme{"W4A16", 4},
                                 Scheme{"W2A16", 2},
                                 Scheme{"W3A16", 3},
                                 Scheme{"W8A16", 8},
                                 Scheme{"FP8", 8, Number::kFp8},
                                 Scheme{"MXFP4", 4, Number::kMxfp4, 32},
                                 Scheme{"NVFP4", 4, Number::kNvfp4, 16}};

constexpr const char* kLeftOut = "left out";

// Codes are packed 32 at a time, along both axes.
constexpr int64_t kPackWidth = 32;

bool Packable(const LayerSet& set) {
  return set.inputs % kPackWidth == 0 && std::ranges::all_of(set.layers, [](const Layer& layer) {
           return layer.outputs % kPackWidth == 0;
         });
}

uint32_t LargestGroup(int64_t inputs) { return std::gcd(inputs, 128); }

// The head goes by "lm_head" whatever its prefix, and only an override that spells that out takes
// it in.
bool Matches(const proto::Rule& rule, const std::string& layer) {
  const auto fits = [&](const char* name) { return fnmatch(rule.layers().c_str(), name, 0) == 0; };
  if (!layer.ends_with("lm_head")) return fits(layer.c_str());
  const bool is_skip = !rule.has_scheme() && !rule.has_group_size() && !rule.has_symmetric();
  return (is_skip || rule.layers().ends_with("lm_head")) &&
         (fits(layer.c_str()) || fits("lm_head"));
}

// Without the overrides that spell out another prefix. A target makes several for each block.
proto::Quantize ForLayersOf(std::string_view prefix, proto::Quantize settings) {
  google::protobuf::erase_if(
      *settings.mutable_overrides()->mutable_rules(), [&](const proto::Rule& rule) {
        const size_t literal = std::min(prefix.size(), rule.layers().find_first_of("*?[\\"));
        return !rule.layers().starts_with(prefix.substr(0, literal));
      });
  return settings;
}

void RequireMatches(const proto::Rules& rules, std::string_view key,
                    const std::vector<std::string>& layers) {
  // A target's many rules come in the layers' order, so each search begins at the last match.
  auto last = layers.begin();
  for (const proto::Rule& rule : rules.rules()) {
    if (rule.optional()) continue;
    const auto matches = [&](const std::string& layer) { return Matches(rule, layer); };
    last = std::find_if(last, layers.end(), matches);
    if (last == layers.end()) last = std::ranges::find_if(layers, matches);
    if (last != layers.end()) continue;
    std::set<std::string> patterns(layers.begin(), layers.end());
    for (const std::string& layer : layers)
      patterns.insert("*" + fs::path(layer).extension().string());
    patterns.erase("*");
    throw InputError(
        "the pattern '{}' in quantize.{} matches no layer that can be quantized; did you mean "
        "'{}'? Patterns are globs over whole names such as {}. Mend it, remove it, or mark it "
        "'optional: true'",
        rule.layers(), key, Nearest(rule.layers(), std::vector(patterns.begin(), patterns.end())),
        layers.front());
  }
}

// A skip beats an override, and later overrides beat earlier ones. Leaves out the name.
proto::PlannedLayer ApplyRules(const proto::Quantize& settings, const OutputScope& scope,
                               const LayerSet& set, const std::string& name) {
  const bool head = set.role == LayerSet::kLogits;
  proto::PlannedLayer layer;
  if (head ? !scope.has_head : !scope.has_mtp && name.starts_with("mtp.")) {
    layer.set_reason(kLeftOut);
    return layer;
  }
  for (const proto::Rule& rule : settings.skip().rules()) {
    if (!Matches(rule, name)) continue;
    layer.set_reason("skip " + rule.layers());
    layer.set_skipped(true);
    return layer;
  }
  if (set.role == LayerSet::kGates) {
    layer.set_reason("gates and routers stay in float");
    return layer;
  }
  layer.set_scheme(settings.scheme());
  layer.set_group_size(settings.group_size());
  layer.set_symmetric(settings.symmetric());
  for (const proto::Rule& rule : settings.overrides().rules()) {
    if (!Matches(rule, name)) continue;
    if (rule.has_scheme()) layer.set_scheme(rule.scheme());
    if (rule.has_group_size()) layer.set_group_size(rule.group_size());
    if (rule.has_symmetric()) layer.set_symmetric(rule.symmetric());
    layer.set_reason("override " + rule.layers());
    layer.set_overridden(true);
  }
  if (head && layer.reason().empty() && !scope.quantizes_head) return {};
  if (const Scheme& scheme = FindScheme(layer.scheme()); scheme.number != Number::kInteger) {
    layer.set_group_size(scheme.group_size);
    layer.set_symmetric(true);
  }
  return layer;
}

bool Alike(const proto::PlannedLayer& a, const proto::PlannedLayer& b) {
  return a.scheme() == b.scheme() && a.group_size() == b.group_size() &&
         a.symmetric() == b.symmetric();
}

// Servers fuse these sets' layers, so a rule for one of them holds for the others too.
std::vector<proto::PlannedLayer> PlanFused(const proto::Quantize& settings,
                                           const OutputScope& scope, std::span<const LayerSet> sets,
                                           std::set<std::string>& notes) {
  const bool gates = sets.front().role == LayerSet::kGates;
  // A format that always quantizes the head takes any vocabulary.
  const bool packable = sets.front().role == LayerSet::kLogits && scope.quantizes_head
                            ? sets.front().inputs % kPackWidth == 0
                            : std::ranges::all_of(sets, Packable);
  std::vector<proto::PlannedLayer> layers;
  for (const LayerSet& set : sets) {
    for (const Layer& layer : set.layers) {
      proto::PlannedLayer& own = layers.emplace_back(ApplyRules(settings, scope, set, layer.name));
      if (!packable && !own.scheme().empty()) {
        own = {};
        own.set_reason("widths are not multiples of 32");
        notes.insert("layers whose widths are not multiples of 32 stay in float");
      }
      own.set_name(layer.name);
    }
  }
  if (gates) return layers;
  const auto ruled = std::ranges::find_if(layers, [](auto& l) { return !l.reason().empty(); });
  const proto::PlannedLayer leader = ruled == layers.end() ? layers.front() : *ruled;
  for (proto::PlannedLayer& layer : layers) {
    if (Alike(layer, leader)) continue;
    const std::string name = layer.name();
    if (!layer.reason().empty()) {
      throw InputError(
          "servers fuse {} and {}, so they must share a scheme, but '{}' and '{}' differ; make "
          "them agree",
          leader.name(), name, leader.reason(), layer.reason());
    }
    layer = leader;
    layer.set_name(name);
    layer.set_reason("fused, " + leader.reason());
    notes.insert(std::format("'{}' also applies to the layers that servers fuse with its matches",
                             leader.reason()));
  }
  return layers;
}

Grid HeldGrid(const proto::PlannedLayer& layer, const proto::PlannedOutput& output,
              const std::vector<Grid>& held) {
  std::vector<std::string> names;
  for (const Grid& grid : held) {
    const std::string scheme = std::format("W{}A16", grid.bits);
    if (layer.scheme() == scheme && layer.group_size() == grid.group_size &&
        layer.symmetric() == grid.symmetric) {
      return grid;
    }
    names.push_back(std::format("{}symmetric {} in groups of {}", grid.symmetric ? "" : "a", scheme,
                                grid.group_size));
  }
  throw InputError(
      "type {} cannot hold {} as '{}' has it, but only as {}; change that, or give output '{}' "
      "'quantize: {{overrides: []}}'",
      output.type(), layer.name(), layer.reason(), Join(names, " or "), output.name());
}

Grid GridFor(const proto::PlannedLayer& layer, int64_t inputs, int64_t least_group) {
  const Scheme& scheme = FindScheme(layer.scheme());
  const int64_t group = layer.group_size() > 0 ? layer.group_size() : inputs;
  if (scheme.number == Number::kInteger && (group % least_group != 0 || inputs % group != 0)) {
    throw InputError(
        "group_size {} does not fit {}: it must be a multiple of {} that divides the layer's {} "
        "inputs. Use {}, or leave it out",
        group, layer.name(), least_group, inputs, LargestGroup(inputs));
  }
  return {scheme.bits, group, layer.symmetric(), scheme.number};
}

}  // namespace

std::vector<std::string> SchemeNames() {
  std::vector<std::string> names(kSchemes.size());
  std::ranges::transform(kSchemes, names.begin(), &Scheme::name);
  return names;
}

const Scheme& FindScheme(std::string_view name) {
  if (const auto* found = std::ranges::find(kSchemes, name, &Scheme::name);
      found != kSchemes.end()) {
    return *found;
  }
  return FindScheme(Choose("scheme", name, SchemeNames()));
}

uint32_t DefaultGroup(const Architecture& architecture) {
  int64_t common = 0;
  for (const Unit& unit : AllUnits(architecture)) {
    for (const LayerSet& set : LayerSets(architecture, unit)) {
      if (Packable(set)) common = std::gcd(common, set.inputs);
    }
  }
  return LargestGroup(common);
}

LayerGrids PlanLayers(const Checkpoint& checkpoint, const OutputScope& scope,
                      proto::PlannedOutput& output, std::set<std::string>& notes) {
  const Architecture& a = checkpoint.config.architecture;
  const proto::Quantize& settings = output.quantize();
  LayerGrids grids;
  std::vector<std::string> quantizable;
  for (const Unit& unit : AllUnits(a)) {
    std::vector<LayerSet> sets = LayerSets(a, unit);
    sets.push_back(GateLayers(a, unit));
    const proto::Quantize own =
        unit.span == Unit::kHead ? settings : ForLayersOf(BlockPrefix(a, unit.block), settings);
    for (const auto fused : sets | std::views::chunk_by(AreFused)) {
      const std::vector<proto::PlannedLayer> layers = PlanFused(own, scope, fused, notes);
      for (auto layer = layers.begin(); const LayerSet& set : fused) {
        for (const auto last = layer + std::ssize(set.layers); layer != last; ++layer) {
          if (set.role != LayerSet::kGates) quantizable.push_back(layer->name());
          if (!layer->scheme().empty()) {
            grids[layer->name()] =
                ToMessage(scope.grids.empty() ? GridFor(*layer, set.inputs, scope.least_group)
                                              : HeldGrid(*layer, output, scope.grids));
          }
          if (layer->reason() == kLeftOut) continue;
          if (unit.span != Unit::kHead || scope.quantizes_head || !layer->reason().empty())
            *output.add_layers() = *layer;
        }
      }
    }
  }
  RequireMatches(settings.overrides(), "overrides", quantizable);
  // Other matrices, such as a vision tower's, stay in float anyway, but may be skipped.
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (tensor.type.shape.size() == 2) quantizable.push_back(name.substr(0, name.rfind('.')));
  }
  RequireMatches(settings.skip(), "skip", quantizable);
  return grids;
}

}  // namespace quarry
