#include "coordinator/plan/publish.h"

#include <algorithm>
#include <map>
#include <regex>

#include "base/error.h"
#include "base/text.h"
#include "hub/front_matter.h"
#include "hub/publish.h"
#include "proto/publish.pb.h"

namespace quarry {
namespace {

constexpr double kMaxSourcePerplexity = 100;

std::string Fill(std::string_view key, const std::string& text, const Placeholders& values) {
  const std::map<std::string, std::string> known = {{"author", values.author},
                                                    {"format", values.format},
                                                    {"model", values.model},
                                                    {"name", values.name},
                                                    {"scheme", values.scheme}};
  std::string filled;
  for (size_t at = 0; at < text.size();) {
    const size_t close = text[at] == '{' ? text.find('}', at) : std::string::npos;
    if (close == std::string::npos) {
      filled += text[at++];
      continue;
    }
    const auto found = known.find(Lower(Trim(text.substr(at + 1, close - at - 1))));
    if (found == known.end() || found->second.empty()) {
      throw InputError(
          "publish.{} cannot have {}; it may have {{model}}, {{scheme}}, {{name}}, {{format}} and, "
          "for a Hub model, {{author}}",
          key, text.substr(at, close - at + 1));
    }
    filled += found->second;
    at = close + 1;
  }
  return filled;
}

// Between the KL of working models and that of broken ones; docs/publish.md has the measurements.
double DefaultMaxKl(const LayerGrids& grids) {
  const auto limit = [](uint32_t bits) {
    return bits > 4 ? 0.1 : bits == 4 ? 0.75 : bits == 3 ? 1.0 : 2.0;
  };
  if (grids.empty()) return limit(16);
  // Layers' errors add up. Hundredths keep the sum exact in any order.
  int64_t hundredths = 0;
  for (const auto& [layer, grid] : grids) hundredths += std::llround(100 * limit(grid.bits()));
  const int64_t mean = hundredths / std::ssize(grids);
  return static_cast<double>(mean) / 100;
}

std::string SchemeOf(const ResolvedOutput& output) {
  if (output.planned.has_budget()) {
    const proto::Budget& budget = output.planned.budget();
    if (budget.target_bytes() == 0) return std::format("{}bpw", budget.target_bits());
    return std::regex_replace(FormatBytes(budget.target_bytes()), std::regex(R"((\.0)? )"), "");
  }
  if (!output.planned.type().empty()) return output.planned.type();
  return output.planned.has_quantize() ? output.planned.quantize().scheme()
                                       : Lower(output.keys.precision());
}

// It makes this output again, whatever the defaults have become.
proto::Recipe RecipeOf(const ResolvedOutput& output, proto::Recipe recipe) {
  recipe.clear_publish();
  recipe.clear_outputs();
  proto::Output& keys = *recipe.add_outputs() = output.keys;
  keys.clear_quantize();
  if (keys.type().empty()) keys.clear_type();
  proto::Quantize& settings = *recipe.mutable_quantize() = output.planned.quantize();
  if (settings.batch_size() == 0) settings.clear_batch_size();
  if (settings.group_size() == 0) settings.clear_group_size();
  if (output.method->defaults == nullptr) settings.clear_iterations();
  if (settings.skip().rules().empty()) settings.clear_skip();
  if (settings.overrides().rules().empty()) settings.clear_overrides();
  if (!output.planned.has_quantize()) recipe.clear_quantize();
  *recipe.mutable_eval()->mutable_gate() = output.planned.gate();
  return recipe;
}

}  // namespace

proto::Publish ResolveTarget(proto::Publish target, const Placeholders& values) {
  if (target.repo().empty())
    throw InputError("'publish' needs the key 'repo', such as my-org/{{model}}-{{scheme}}");
  if (target.repo().find('{') < target.repo().find('/'))
    throw InputError("publish.repo must begin with its owner, written out, and a slash");
  target.set_repo(Fill("repo", target.repo(), values));
  CheckRepositoryId(target.repo());
  if (target.has_failed_logs()) CheckRepositoryId(target.failed_logs());
  target.set_branch(target.has_branch() ? Fill("branch", target.branch(), values) : "main");
  static const std::regex kBranch(R"(\w[\w-]*([./]\w[\w-]*)*)");
  if (target.branch().size() > 200 || !std::regex_match(target.branch(), kBranch) ||
      !IsBranchName(target.branch())) {
    throw InputError("'{}' cannot name a branch; use letters, digits and - _ . /", target.branch());
  }
  if (!target.has_private_()) target.set_private_(true);
  return target;
}

void RequireEval(const proto::Recipe& recipe) {
  if (recipe.skip_eval() && recipe.has_publish()) {
    throw InputError(
        "nothing is published without passing its gate, which needs eval; set 'eval: true'");
  }
}

void PrepareGate(proto::Recipe& recipe, const Architecture& architecture) {
  RequireEval(recipe);
  const proto::Gate& gate = recipe.eval().gate();
  if (gate.has_min_draft_acceptance() && !architecture.has_mtp())
    throw InputError("eval.gate.min_draft_acceptance needs a model with an MTP head; remove it");
  if ((gate.has_min_accuracy() || gate.has_max_accuracy_drop() || gate.has_max_flips()) &&
      recipe.eval().tasks().empty()) {
    throw InputError("eval.gate has a limit on tasks, but there are none; add eval.tasks");
  }
  if (recipe.has_publish() && !gate.has_max_source_perplexity())
    recipe.mutable_eval()->mutable_gate()->set_max_source_perplexity(kMaxSourcePerplexity);
}

void PlanPublishing(std::vector<ResolvedOutput>& outputs, SourceModel& model, JobGraph& graph,
                    const proto::Plan& plan) {
  const proto::Recipe& recipe = plan.recipe();
  if (recipe.skip_eval()) return;
  const auto has_mtp = [](const ResolvedOutput& output) { return output.scope.has_mtp; };
  if (recipe.eval().gate().has_min_draft_acceptance() && std::ranges::none_of(outputs, has_mtp))
    throw InputError("eval.gate.min_draft_acceptance needs an output with the MTP head; remove it");
  for (ResolvedOutput& output : outputs) {
    proto::Gate& gate = *output.planned.mutable_gate() = recipe.eval().gate();
    if (!output.scope.has_mtp) gate.clear_min_draft_acceptance();
    if (recipe.has_publish() && !gate.has_max_kl()) gate.set_max_kl(DefaultMaxKl(output.grids));
  }
  if (!recipe.has_publish()) return;

  proto::PublishTask task;
  if (const auto base = model.revision()) *task.mutable_base() = *base;
  if (model.folder().Has("README.md"))
    task.set_inherited(InheritedMetadata(model.folder().read_file("README.md")));
  const fs::path source = task.has_base() ? task.base().id() : model.name();
  // By repository and branch.
  std::map<std::string, std::string> taken;
  for (ResolvedOutput& output : outputs) {
    proto::PlannedOutput& planned = output.planned;
    task.set_scheme(SchemeOf(output));
    const proto::Publish& target = *task.mutable_target() =
        ResolveTarget(recipe.publish(),
                      {.model = (source.has_filename() ? source : source.parent_path()).filename(),
                       .author = task.has_base() ? source.parent_path() : "",
                       .name = planned.name(),
                       .format = planned.format(),
                       .scheme = task.scheme()});
    const auto [other, is_new] =
        taken.try_emplace(Lower(target.repo()) + " " + target.branch(), planned.name());
    if (!is_new) {
      throw InputError(
          "outputs '{}' and '{}' would both go to {}; put {{name}} in publish.repo or "
          "publish.branch",
          other->second, planned.name(), target.repo());
    }
    if (Lower(target.repo()) == Lower(task.base().id()) && target.branch() == "main")
      throw InputError("publish.repo is {}, the source itself; choose another", target.repo());
    *task.mutable_recipe() = RecipeOf(output, recipe);
    task.set_usage(output.format->Usage(output.keys, fs::path(target.repo()).filename()));
    planned.set_repo(target.repo());
    planned.set_publish_key(graph.Add(kPublishStage, task,
                                      {.label = "publish " + planned.name(),
                                       .inputs = {{"model", planned.assemble_key()},
                                                  {"score", planned.score_key()},
                                                  {"passage", plan.passage_key()}},
                                       .cost = CopyCost(planned.bytes())}));
  }
}

}  // namespace quarry
