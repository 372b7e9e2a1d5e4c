#include "coordinator/plan/outputs.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "coordinator/plan/layer_rules.h"
#include "stages/messages.h"

namespace quarry {
namespace {

// An output's keys replace the recipe's.
proto::Quantize MergeSettings(const proto::Recipe& recipe, const proto::Quantize& own) {
  proto::Quantize settings = recipe.quantize();
  if (own.has_skip()) settings.clear_skip();
  if (own.has_overrides()) settings.clear_overrides();
  if (own.has_target()) settings.clear_target();
  settings.MergeFrom(own);
  if (settings.target().ByteSizeLong() == 0) settings.clear_target();
  settings.set_scheme(FindScheme(settings.has_scheme() ? settings.scheme() : "W4A16").name);
  if (!settings.has_symmetric()) settings.set_symmetric(true);
  return settings;
}

void ApplyType(const ResolvedOutput& output, proto::Quantize& settings) {
  const Grid& grid = output.scope.grids.front();
  const std::string scheme = std::format("W{}A16", grid.bits);
  const proto::Quantize& own = output.keys.quantize();
  const auto require = [&](const char* key, bool given, bool agrees) {
    if (!given || (agrees && !output.scope.always_encodes)) return;
    throw InputError(
        "output '{}' has type {}, which fixes scheme, group size and symmetry; remove its "
        "'quantize.{}'",
        output.keys.name(), output.keys.type(), key);
  };
  require("scheme", own.has_scheme(), settings.scheme() == scheme);
  require("group_size", own.has_group_size(), own.group_size() == grid.group_size);
  require("symmetric", own.has_symmetric(), own.symmetric() == grid.symmetric);
  settings.set_scheme(scheme);
  settings.set_group_size(grid.group_size);
  settings.set_symmetric(grid.symmetric);
}

// The format fixes some settings, and defaults fill the rest.
proto::Quantize FillSettings(proto::Quantize settings, const ResolvedOutput& output,
                             const Architecture& architecture) {
  const proto::Quantize& own = output.keys.quantize();
  if (!output.scope.grids.empty()) ApplyType(output, settings);
  if (const std::string& fixed = output.scope.scheme; !fixed.empty()) {
    if (own.has_scheme() && settings.scheme() != fixed) {
      throw InputError("output '{}' has scheme {}, but its precision means {}; give only one",
                       output.keys.name(), settings.scheme(), fixed);
    }
    settings.set_scheme(fixed);
  }
  if (!settings.has_group_size()) settings.set_group_size(DefaultGroup(architecture));
  for (proto::Rule& rule : *settings.mutable_overrides()->mutable_rules()) {
    if (rule.has_scheme()) rule.set_scheme(FindScheme(rule.scheme()).name);
  }
  for (proto::Rules* rules : {settings.mutable_skip(), settings.mutable_overrides()}) {
    for (proto::Rule& rule : *rules->mutable_rules()) {
      rule.set_layers(output.format->Glob(architecture, rule.layers()));
    }
  }
  return settings;
}

// A format that always encodes can make use of the data, but not of another's codes.
const MethodDescription& ChooseMethod(const OutputSpec& output, const proto::Quantize& settings,
                                      std::set<std::string>& notes) {
  const std::string name = settings.has_method() ? Lower(settings.method()) : "auto";
  const MethodDescription& asked = FindMethod(settings.has_method() ? settings.method() : name);
  if (!output.scope.always_encodes) {
    if (!asked.weighs) return asked;
    throw InputError("method {} is for gguf's K types; give output '{}' another, such as auto",
                     asked.name, output.keys.name());
  }
  const MethodDescription& used = FindMethod(asked.reads_hidden ? "imatrix" : "rtn");
  if (&used != &asked && name != "auto") {
    notes.insert(std::format("type {} has encoders of its own, so it uses method {}, not {}",
                             output.keys.type(), used.name, asked.name));
  }
  return used;
}

void ApplyMethod(const MethodDescription& method, proto::Quantize& settings,
                 std::set<std::string>& notes) {
  settings.set_method(method.name);
  if (settings.effort() > kMaxEffort) {
    throw InputError("quantize.effort is {}, but must be from 1 to {}", settings.effort(),
                     kMaxEffort);
  }
  if (method.defaults == nullptr) {
    if (!method.weighs &&
        (settings.has_iterations() || settings.has_batch_size() || settings.has_effort())) {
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
          : method.defaults(FindScheme(settings.scheme()).bits, std::max(1U, settings.effort()));
  if (!settings.has_iterations()) settings.set_iterations(defaults.iterations);
  if (settings.iterations() > 0 && method.passes > 0 &&
      FindScheme(settings.scheme()).number != Number::kInteger) {
    notes.insert("refit's steps move only integer layers; 'method: autoround' takes steps on all");
  }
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
  if (!method.reads_hidden || method.weighs) settings.clear_chain();
}

void NoteLeftOut(const OutputSpec& output, const Checkpoint& checkpoint,
                 std::set<std::string>& notes) {
  const TensorShapes used = ModelTensors(checkpoint.config.architecture);
  for (const auto& [tensor, stored] : checkpoint.tensors) {
    const bool is_mtp = tensor.starts_with("mtp.");
    if (used.contains(tensor) && (output.scope.has_mtp || !is_mtp)) continue;
    const bool is_vision = tensor.contains("vis") || tensor.contains("multi_modal");
    notes.insert(std::format("output '{}' leaves out {}", output.keys.name(),
                             is_mtp      ? "the MTP head"
                             : is_vision ? "the vision tower"
                                         : "tensors that the decoder does not use"));
  }
}

std::string OutputName(const proto::Output& output, const Format& format) {
  std::string name = output.has_name() ? output.name() : std::string(format.name());
  if (IsReservedName(name) || name.find_first_of(std::string("/\0", 2)) != std::string::npos ||
      name.size() > 200) {
    throw InputError("an output cannot be named '{}'; use a plain folder name", name);
  }
  return name;
}

}  // namespace

bool IsReservedName(const std::string& name) {
  return name.starts_with('.') || name == "logs" || name == "edited" || name.starts_with("report.");
}

ResolvedOutput ResolveOutput(const proto::Recipe& recipe, const proto::Output& output,
                             const Checkpoint& checkpoint, std::set<std::string>& notes) {
  const Architecture& architecture = checkpoint.config.architecture;
  ResolvedOutput resolved;
  const Format& format = *(resolved.format = &FindFormat(output.format()));
  resolved.keys = output;
  resolved.keys.set_name(OutputName(output, format));
  CheckKeys(format, output);
  const proto::Quantize asked = MergeSettings(recipe, output.quantize());
  const Scheme& scheme = FindScheme(asked.scheme());
  resolved.keys.set_type(format.ChooseType(
      output, {.bits = scheme.bits, .symmetric = asked.symmetric(), .number = scheme.number}));
  const OutputScope& scope = resolved.scope = format.Scope(resolved.keys, checkpoint, notes);
  if (!scope.has_rest) NoteLeftOut(resolved, checkpoint, notes);
  proto::PlannedOutput& planned = resolved.planned;
  planned.set_name(resolved.keys.name());
  planned.set_format(format.name());
  planned.set_type(resolved.keys.type());
  if (!scope.quantizes) {
    if (output.has_quantize()) {
      throw InputError(
          "output '{}' is in float, so its 'quantize' would do nothing; remove it, or choose a "
          "quantized precision or type",
          planned.name());
    }
    // It reads no data.
    resolved.method = &FindMethod("rtn");
    return resolved;
  }

  proto::Quantize& settings = *planned.mutable_quantize() =
      FillSettings(asked, resolved, architecture);
  resolved.method = &ChooseMethod(resolved, settings, notes);
  ApplyMethod(*resolved.method, settings, notes);
  const bool chosen = recipe.quantize().has_group_size() || output.quantize().has_group_size();
  if (FindScheme(settings.scheme()).number != Number::kInteger &&
      (chosen || !settings.symmetric())) {
    notes.insert(settings.scheme() +
                 " has its own groups and is symmetric, whatever the recipe says");
  }
  resolved.grids = PlanLayers(checkpoint, scope, planned, notes);
  if (resolved.grids.empty()) {
    throw InputError("output '{}' would quantize no layer ({}); leave at least one", planned.name(),
                     planned.layers(0).reason());
  }
  const auto is_float = [](const auto& layer) { return FromMessage(layer.second).is_float(); };
  if (resolved.method->integers_only && std::ranges::any_of(resolved.grids, is_float)) {
    throw InputError("method {} is for integer schemes; for FP8, MXFP4 or NVFP4 use rtn or auto",
                     settings.method());
  }
  format.Check(resolved, architecture, notes);
  format.NameTypes(resolved, checkpoint);
  return resolved;
}

std::vector<ResolvedOutput> ResolveOutputs(const proto::Recipe& recipe,
                                           const Checkpoint& checkpoint,
                                           std::set<std::string>& notes) {
  std::vector<proto::Output> wanted(recipe.outputs().begin(), recipe.outputs().end());
  if (wanted.empty()) wanted.emplace_back().set_format("auto_round");

  std::vector<ResolvedOutput> outputs;
  std::set<std::string> names;
  for (const proto::Output& output : wanted) {
    outputs.push_back(ResolveOutput(recipe, output, checkpoint, notes));
    if (const std::string& name = outputs.back().planned.name(); !names.insert(name).second) {
      throw InputError("two outputs are named '{}'; give each its own 'name'", name);
    }
  }
  return outputs;
}

}  // namespace quarry
