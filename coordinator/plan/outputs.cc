#include "coordinator/plan/outputs.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

// Codes are packed 32 at a time, along both axes.
constexpr int64_t kPackWidth = 32;

std::string CanonicalScheme(const std::string& scheme) {
  static const std::vector<std::string> kSchemes = {"W4A16", "W2A16", "W3A16", "W8A16"};
  return Choose("scheme", scheme, kSchemes);
}

int Bits(const std::string& scheme) { return scheme[1] - '0'; }

bool Packable(const LayerSet& set) {
  return set.inputs % kPackWidth == 0 && std::ranges::all_of(set.layers, [](const Layer& layer) {
           return layer.outputs % kPackWidth == 0;
         });
}

uint32_t LargestGroup(int64_t inputs) { return std::gcd(inputs, 128); }

bool Matches(const proto::Rule& rule, const std::string& layer) {
  return fnmatch(rule.layers().c_str(), layer.c_str(), 0) == 0;
}

void RequireMatches(const proto::Rules& rules, std::string_view key,
                    const std::vector<std::string>& layers) {
  for (const proto::Rule& rule : rules.rules()) {
    const auto matches = [&](const std::string& layer) { return Matches(rule, layer); };
    if (rule.optional() || std::ranges::any_of(layers, matches)) continue;
    std::vector<std::string> patterns = layers;
    for (const std::string& layer : layers) {
      patterns.push_back("*" + fs::path(layer).extension().string());
    }
    std::erase(patterns, "*");
    throw InputError(
        "the pattern '{}' in quantize.{} matches no layer that can be quantized; did you mean "
        "'{}'? Patterns are globs over whole names such as {}, and the head and embedding always "
        "stay in float. Mend it, remove it, or mark it 'optional: true'",
        rule.layers(), key, Nearest(rule.layers(), patterns), layers.front());
  }
}

// An output's keys replace the recipe's, and defaults fill the rest.
proto::Quantize Settings(const proto::Recipe& recipe, const proto::Quantize& own,
                         const std::vector<LayerSet>& sets) {
  proto::Quantize settings = recipe.quantize();
  if (own.has_skip()) settings.clear_skip();
  if (own.has_overrides()) settings.clear_overrides();
  settings.MergeFrom(own);

  settings.set_scheme(CanonicalScheme(settings.has_scheme() ? settings.scheme() : "W4A16"));
  if (!settings.has_symmetric()) settings.set_symmetric(true);
  if (!settings.has_group_size()) {
    int64_t common = 0;
    for (const LayerSet& set : sets) common = Packable(set) ? std::gcd(common, set.inputs) : common;
    settings.set_group_size(LargestGroup(common));
  }
  for (proto::Rule& rule : *settings.mutable_overrides()->mutable_rules()) {
    if (rule.has_scheme()) rule.set_scheme(CanonicalScheme(rule.scheme()));
  }
  return settings;
}

const MethodDescription& ApplyMethod(proto::Quantize& settings, std::set<std::string>& notes) {
  const MethodDescription& method = FindMethod(settings.has_method() ? settings.method() : "auto");
  settings.set_method(method.name);
  if (settings.effort() > kMaxEffort) {
    throw InputError("quantize.effort is {}, but must be from 1 to {}", settings.effort(),
                     kMaxEffort);
  }
  if (method.defaults == nullptr) {
    if (settings.has_iterations() || settings.has_batch_size() || settings.has_effort()) {
      notes.insert(std::format(
          "method {} takes no steps, so 'effort', 'iterations' and 'batch_size' do not affect it; "
          "'method: auto' uses them",
          method.name));
    }
    settings.clear_iterations();
    settings.clear_batch_size();
  }
  const MethodSettings defaults =
      method.defaults == nullptr
          ? MethodSettings()
          : method.defaults(Bits(settings.scheme()), std::max(1U, settings.effort()));
  if (!settings.has_iterations()) settings.set_iterations(defaults.iterations);
  if (settings.iterations() == 0 && method.defaults != nullptr && method.passes == 0) {
    throw InputError("method {} needs 'iterations' above 0; 'method: rtn' takes no steps",
                     method.name);
  }
  if (settings.iterations() == 0 && settings.has_batch_size()) {
    notes.insert("'batch_size' has no effect without steps; 'iterations' or 'effort: 3' adds them");
  }
  if (!settings.has_batch_size()) settings.set_batch_size(defaults.batch_size);
  if (!settings.has_chain()) settings.set_chain(defaults.chain);
  if (settings.iterations() == 0) settings.set_batch_size(0);
  if (!method.reads_hidden) settings.clear_chain();
  return method;
}

// A skip beats an override, and later overrides beat earlier ones.
proto::PlannedLayer ApplyRules(const proto::Quantize& settings, const std::string& name) {
  proto::PlannedLayer layer;
  for (const proto::Rule& rule : settings.skip().rules()) {
    if (!Matches(rule, name)) continue;
    layer.set_reason("skip " + rule.layers());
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
  }
  return layer;
}

bool Alike(const proto::PlannedLayer& a, const proto::PlannedLayer& b) {
  return a.scheme() == b.scheme() && a.group_size() == b.group_size() &&
         a.symmetric() == b.symmetric();
}

// Servers fuse a set's layers, so a rule for one of them holds for the others too.
std::vector<proto::PlannedLayer> PlanSet(const proto::Quantize& settings, const LayerSet& set,
                                         std::set<std::string>& notes) {
  std::vector<proto::PlannedLayer> layers;
  for (const Layer& layer : set.layers) {
    layers.push_back(Packable(set) ? ApplyRules(settings, layer.name) : proto::PlannedLayer());
    layers.back().set_name(layer.name);
    if (!Packable(set)) {
      layers.back().set_reason("widths are not multiples of 32");
      notes.insert("layers whose widths are not multiples of 32 stay in float");
    }
  }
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
  const uint32_t group = leader.group_size();
  if (!leader.scheme().empty() && (group % kPackWidth != 0 || set.inputs % group != 0)) {
    throw InputError(
        "group_size {} does not fit {}: it must be a multiple of 32 that divides the layer's {} "
        "inputs. Use {}, or leave it out",
        group, leader.name(), set.inputs, LargestGroup(set.inputs));
  }
  return layers;
}

std::string OutputName(const proto::Output& output, const Format& format) {
  std::string name = output.has_name() ? output.name() : std::string(format.name());
  if (name.starts_with('.') || name.find_first_of(std::string("/\0", 2)) != std::string::npos ||
      name.size() > 200 || name == "logs" || name == "edited" || name.starts_with("report.")) {
    throw InputError("an output cannot be named '{}'; use a plain folder name", name);
  }
  return name;
}

ResolvedOutput Resolve(const proto::Recipe& recipe, const proto::Output& output,
                       const std::vector<LayerSet>& sets, std::set<std::string>& notes) {
  ResolvedOutput resolved{.format = &FindFormat(output.format())};
  proto::PlannedOutput& planned = resolved.planned;
  planned.set_name(OutputName(output, *resolved.format));
  planned.set_format(resolved.format->name());
  proto::Quantize& settings = *planned.mutable_quantize() =
      Settings(recipe, output.quantize(), sets);
  resolved.method = &ApplyMethod(settings, notes);

  std::vector<std::string> names;
  for (const LayerSet& set : sets) {
    for (proto::PlannedLayer& layer : PlanSet(settings, set, notes)) {
      names.push_back(layer.name());
      if (!layer.scheme().empty()) {
        proto::Grid& grid = resolved.grids[layer.name()];
        grid.set_bits(Bits(layer.scheme()));
        grid.set_group_size(layer.group_size());
        grid.set_symmetric(layer.symmetric());
      }
      *planned.add_layers() = std::move(layer);
    }
  }
  RequireMatches(settings.overrides(), "overrides", names);
  // These stay in float anyway.
  names.insert(names.end(), {"lm_head", "model.embed_tokens"});
  RequireMatches(settings.skip(), "skip", names);
  if (resolved.grids.empty()) {
    throw InputError("output '{}' would quantize no layer ({}); leave at least one", planned.name(),
                     planned.layers(0).reason());
  }
  return resolved;
}

}  // namespace

std::vector<ResolvedOutput> ResolveOutputs(const proto::Recipe& recipe,
                                           const Architecture& architecture,
                                           std::vector<std::string>& notes) {
  std::vector<LayerSet> sets;
  for (int64_t block = 0; block < architecture.blocks; ++block) {
    std::ranges::move(LayerSets(architecture, block), std::back_inserter(sets));
  }
  std::vector<proto::Output> wanted(recipe.outputs().begin(), recipe.outputs().end());
  if (wanted.empty()) wanted.emplace_back().set_format("auto_round");

  std::vector<ResolvedOutput> outputs;
  std::set<std::string> names;
  std::set<std::string> distinct_notes;
  for (const proto::Output& output : wanted) {
    outputs.push_back(Resolve(recipe, output, sets, distinct_notes));
    if (const std::string& name = outputs.back().planned.name(); !names.insert(name).second) {
      throw InputError("two outputs are named '{}'; give each its own 'name'", name);
    }
  }
  notes.insert(notes.end(), distinct_notes.begin(), distinct_notes.end());
  return outputs;
}

}  // namespace quarry
