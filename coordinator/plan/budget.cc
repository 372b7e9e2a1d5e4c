#include "coordinator/plan/budget.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "coordinator/plan/knapsack.h"
#include "coordinator/plan/layer_rules.h"
#include "stages/messages.h"
#include "stages/sensitivity/metrics.h"

namespace quarry {
namespace {

// How near its target an output should come.
constexpr double kTolerance = 0.01;

struct Count {
  uint64_t weights = 0;
  // With scales and zero points.
  uint64_t bits = 0;
};

Count CountQuantized(const Architecture& a, const LayerGrids& grids) {
  Count count;
  for (const Unit& unit : AllUnits(a)) {
    const std::vector<LayerSet> sets = LayerSets(a, unit);
    for (const auto& [index, grid] : SetGrids(sets, grids)) {
      const LayerSet& set = sets[index];
      const bool has_byte_scales = grid.number == Number::kMxfp4 || grid.number == Number::kNvfp4;
      const int group_bits = (has_byte_scales ? 8 : 16) + (grid.symmetric ? 0 : grid.bits);
      count.weights += set.weights();
      count.bits +=
          set.weights() * grid.bits + set.outputs() * grid.Groups(set.inputs) * group_bits;
    }
  }
  return count;
}

// Lets a format plan a folder, and keeps none of the jobs.
class DryJobs final : public OutputJobs {
 public:
  explicit DryJobs(OutputJobs& real) : real_(real) {}

  const Checkpoint& checkpoint() const override { return real_.checkpoint(); }
  proto::Weights Weights(const TensorShapes& tensors) override { return real_.Weights(tensors); }
  uint64_t Bytes(const TensorShapes& tensors) const override { return real_.Bytes(tensors); }
  std::vector<proto::SourceFile> SideFiles() override { return real_.SideFiles(); }
  bool evaluates() const override { return real_.evaluates(); }
  std::string Add(const StageDescription& /*stage*/, const google::protobuf::Message& /*settings*/,
                  JobSpec /*spec*/) override {
    return "dry";
  }

 private:
  OutputJobs& real_;
};

// At most, as near as the plan can tell.
uint64_t FolderBytes(const ResolvedOutput& output, OutputJobs& jobs) {
  const Architecture& a = jobs.checkpoint().config.architecture;
  std::vector<TunedLayers> tuned;
  for (const Unit& unit : AllUnits(a)) {
    TunedLayers own{.unit = unit, .key = "dry"};
    for (const LayerSet& set : LayerSets(a, unit)) {
      for (const Layer& layer : set.layers) {
        if (output.grids.contains(layer.name)) own.grids[layer.name] = output.grids.at(layer.name);
      }
    }
    if (!own.grids.empty()) tuned.push_back(std::move(own));
  }
  DryJobs dry(jobs);
  const uint64_t bytes = output.format->Plan(output, tuned, dry).bytes;
  return bytes + bytes / 1000;
}

}  // namespace

void CheckBudget(const proto::Target& target) {
  if (target.has_bits() == target.has_size()) {
    throw InputError("quantize.target takes either 'bits' or 'size', such as {{bits: 3.5}}");
  }
  for (const std::string& scheme : target.schemes()) FindScheme(scheme);
}

BudgetPlanner::BudgetPlanner(const proto::Recipe& recipe, ResolvedOutput output, OutputJobs& jobs,
                             std::set<std::string>& notes)
    : recipe_(recipe),
      output_(std::move(output)),
      jobs_(jobs),
      a_(jobs.checkpoint().config.architecture),
      parts_(FindFreeParts(output_, a_)),
      weights_(CountQuantized(a_, output_.grids).weights) {
  CheckBudget(target());
  if (output_.scope.always_encodes) {
    throw InputError(
        "type {} has its own mix, so output '{}' can have no target; give it type Q4_0, or "
        "'quantize: {{target: {{}}}}'",
        output_.keys.type(), output_.keys.name());
  }
  if (survey().units.empty()) {
    throw InputError(
        "skips and overrides decide every layer of output '{}', so its target has nothing to "
        "choose; remove one or the other",
        output_.keys.name());
  }
  limit_ =
      target().has_size()
          ? target().size()
          : static_cast<uint64_t>(std::min(target().bits(), 1e3) * static_cast<double>(weights_));
  FindCandidates(notes);
  CheckRange();
  GroupParts();
}

void BudgetPlanner::FindCandidates(std::set<std::string>& notes) {
  std::set<std::string> schemes;
  for (const std::string& scheme : target().schemes()) schemes.emplace(FindScheme(scheme).name);
  if (schemes.empty()) schemes = {"W2A16", "W3A16", "W4A16", "W8A16"};
  std::string refusal = "name more in quantize.target.schemes";
  for (const std::string& scheme : schemes) {
    try {
      std::set<std::string> unsaid;
      const ResolvedOutput uniform = With(std::vector(parts_.size(), scheme), unsaid);
      proto::Grid grid = uniform.grids.at(parts_.front().set.layers.front().name);
      if (FindScheme(scheme).number == Number::kFp8) grid.clear_group_size();
      candidates_.push_back({scheme, grid, SizeOf(uniform)});
    } catch (const InputError& error) {
      refusal = std::format("give it 'quantize: {{target: {{}}}}'. It refuses {}: {}", scheme,
                            error.what());
      if (target().schemes().empty()) continue;
      notes.insert(std::format("output '{}' cannot have {}, so its target does without",
                               output_.keys.name(), scheme));
    }
  }
  if (candidates_.size() < 2) {
    throw InputError("a target needs two schemes to choose from, but output '{}' has {}; {}",
                     output_.keys.name(),
                     candidates_.empty() ? "none" : "only " + candidates_.front().scheme, refusal);
  }
  std::ranges::stable_sort(candidates_, {}, &Candidate::size);
}

void BudgetPlanner::CheckRange() const {
  const Candidate& least = candidates_.front();
  const Candidate& most = candidates_.back();
  if (limit_ >= least.size && (1 - kTolerance) * static_cast<double>(limit_) <= most.size) return;
  throw InputError(
      "output '{}' cannot meet its target: it can have from {} in {} to {} in {}. Choose a target "
      "in that range, or change the schemes, group size, skips or overrides",
      output_.keys.name(), Word(least.size), least.scheme, Word(most.size), most.scheme);
}

void BudgetPlanner::GroupParts() {
  groups_.resize(parts_.size());
  std::ranges::iota(groups_, 0);
  // The MTP block leaves KL alone, and follows the nearest block that has the same part.
  std::map<std::string, size_t> latest;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const std::string& name = parts_[i].choice.part();
    if (parts_[i].unit.block == a_.blocks && latest.contains(name)) groups_[i] = latest.at(name);
    latest[name] = i;
  }
  const auto is_routed = [](const FreePart& part) { return part.set.routed; };
  const size_t first = std::ranges::find_if(parts_, is_routed) - parts_.begin();
  if (first == parts_.size()) return;
  try {
    std::vector schemes(parts_.size(), candidates_[0].scheme);
    schemes[first] = candidates_[1].scheme;
    std::set<std::string> unsaid;
    With(schemes, unsaid);
  } catch (const InputError&) {
    // The format needs one scheme for the experts of all blocks.
    for (size_t i = first; i < parts_.size(); ++i) {
      if (is_routed(parts_[i])) groups_[i] = first;
    }
  }
}

ResolvedOutput BudgetPlanner::With(const std::vector<std::string>& schemes,
                                   std::set<std::string>& notes) const {
  proto::Output keys = output_.keys;
  if (keys.type().empty()) keys.clear_type();
  keys.mutable_quantize()->mutable_target()->Clear();
  proto::Rules& rules = *keys.mutable_quantize()->mutable_overrides() =
      output_.planned.quantize().overrides();
  for (size_t i = 0; i < parts_.size(); ++i) {
    proto::Rule& rule = *rules.add_rules();
    rule.set_layers(parts_[i].choice.layers());
    rule.set_scheme(schemes[i]);
  }
  return ResolveOutput(recipe_, keys, jobs_.checkpoint(), notes);
}

uint64_t BudgetPlanner::SizeOf(const ResolvedOutput& output) const {
  return target().has_size() ? FolderBytes(output, jobs_) : CountQuantized(a_, output.grids).bits;
}

// Rounded up, so that it serves as a target.
std::string BudgetPlanner::Word(uint64_t size) const {
  const bool is_large = size >= 1e9;
  const double unit = target().has_bits() ? static_cast<double>(weights_) : is_large ? 1e9 : 1e6;
  return std::format("{} {}", std::ceil(1000 * static_cast<double>(size) / unit) / 1000,
                     target().has_bits() ? "bits"
                     : is_large          ? "GB"
                                         : "MB");
}

Survey BudgetPlanner::survey() const {
  Survey survey{.samples = target().samples()};
  for (const Candidate& candidate : candidates_) *survey.task.add_grids() = candidate.grid;
  survey.task.set_feedback(output_.method->reads_hidden);
  survey.task.set_seed(recipe_.seed());
  for (const FreePart& part : parts_) {
    if (part.unit.block < a_.blocks && !std::ranges::contains(survey.units, part.unit))
      survey.units.push_back(part.unit);
  }
  return survey;
}

std::vector<proto::Choice> BudgetPlanner::Choices(
    const std::vector<proto::JobResult>& results) const {
  const std::vector<Unit> units = survey().units;
  std::vector<proto::Choice> choices;
  for (const FreePart& part : parts_) {
    proto::Choice& choice = choices.emplace_back(part.choice);
    const size_t unit = std::ranges::find(units, part.unit) - units.begin();
    for (size_t grid = 0; unit < results.size() && grid < candidates_.size(); ++grid) {
      const auto found = results[unit].metrics().find(SensitivityMetric(part.set, grid));
      if (found == results[unit].metrics().end() || !std::isfinite(found->second)) {
        throw InputError("{} could not be measured; check the model's weights and config",
                         choice.layers());
      }
      choice.add_expected_kl(found->second);
    }
  }
  return choices;
}

ResolvedOutput BudgetPlanner::Spend(const std::vector<proto::JobResult>& results,
                                    std::set<std::string>& notes) const {
  std::vector<proto::Choice> choices = Choices(results);
  double free_weights = 0;
  for (const proto::Choice& choice : choices) free_weights += static_cast<double>(choice.weights());
  const uint64_t least = candidates_.front().size;
  // The item of a part that follows another stays empty.
  std::vector items(parts_.size(), std::vector<Option>(candidates_.size()));
  for (size_t i = 0; i < parts_.size(); ++i) {
    const auto weights = static_cast<double>(choices[i].weights());
    for (int own = 0; own < std::ssize(candidates_); ++own) {
      Option& option = items[groups_[i]][own];
      option.size += static_cast<uint64_t>(static_cast<double>(candidates_[own].size - least) *
                                           weights / free_weights);
      // Without a measurement, each bit is taken to quarter the error.
      const double guess = weights * std::pow(0.25, candidates_[own].grid.bits());
      if (results.empty()) option.loss += guess;
      if (!choices[i].expected_kl().empty()) option.loss += choices[i].expected_kl(own);
    }
  }

  ResolvedOutput output;
  std::vector<std::string> schemes(parts_.size());
  std::set<std::string> said;
  uint64_t size = 0;
  // Sizes are nearly, but not quite, in proportion to weights.
  for (uint64_t room = limit_ - least, tries = 0; tries == 0 || size > limit_; ++tries) {
    if (tries > 0) room -= std::min(room, (size - limit_) << (tries - 1));
    const std::vector<size_t> picks = SolveKnapsack(items, room);
    for (size_t i = 0; i < parts_.size(); ++i)
      schemes[i] = candidates_[room == 0 ? 0 : picks[groups_[i]]].scheme;
    output = With(schemes, said = {});
    size = SizeOf(output);
  }
  notes.merge(said);
  if (static_cast<double>(size) < (1 - kTolerance) * static_cast<double>(limit_)) {
    notes.insert(std::format(
        "output '{}' stays below its target, at {}: no larger choice within it is expected to be "
        "better",
        output_.keys.name(), Word(size)));
  }

  proto::Budget& budget = *output.planned.mutable_budget();
  budget.set_target_bits(target().bits());
  budget.set_target_bytes(target().size());
  budget.set_bits(static_cast<double>(CountQuantized(a_, output.grids).bits) /
                  static_cast<double>(weights_));
  budget.set_measured(!results.empty());
  for (const Candidate& candidate : candidates_) budget.add_schemes(candidate.scheme);
  std::set<std::string> reasons;
  for (size_t i = 0; i < parts_.size(); ++i) {
    (*budget.add_choices() = choices[i]).set_scheme(schemes[i]);
    reasons.insert("override " + choices[i].layers());
  }
  for (proto::PlannedLayer& layer : *output.planned.mutable_layers()) {
    if (reasons.contains(layer.reason()))
      layer.set_reason(results.empty() ? "target, as a guess" : "target");
  }
  return output;
}

}  // namespace quarry
