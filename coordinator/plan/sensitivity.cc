#include "coordinator/plan/sensitivity.h"

#include <algorithm>
#include <format>

#include "coordinator/plan/passes.h"
#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {
namespace {

constexpr int64_t kDefaultTokens = 8192;
constexpr int64_t kLeastSamples = 4;

// Of a step over some samples, which measures on so many grids.
JobSpec Estimate(const Architecture& a, const Unit& unit, int64_t samples, int64_t tokens,
                 int64_t grids) {
  constexpr double kCostPerRounding = 2000;
  const int64_t weights = UnitWeights(a, unit);
  const double passes = grids == 0 ? 3 : 5;
  JobSpec spec{.cost = passes * static_cast<double>(samples) * ForwardCost(a, unit, tokens) +
                       kCostPerRounding * static_cast<double>(grids * weights)};
  if (unit.span == Unit::kHead) {
    spec.memory_bytes =
        3 * HeadBytes(a) + 4 * a.width * (grids == 0 ? samples * tokens : 3 * a.width);
    return spec;
  }
  // Experts are held one at a time. The shared one is the largest, and takes every token.
  const bool has_experts = unit.span == Unit::kExperts;
  const Unit held = has_experts ? Unit{unit.block, Unit::kExpert, ExpertCount(a) - 1} : unit;
  const int64_t rows = tokens * std::min(samples, ForwardSamples(unit, tokens));
  spec.memory_bytes =
      (5 + 2 * grids) * UnitWeights(a, held) + (has_experts ? 20 * rows * a.width : 0);
  for (const LayerSet& set : LayerSets(a, held)) {
    spec.memory_bytes +=
        2 * SliceBytes(a, held, set, tokens) * rows / (tokens * SliceSamples(tokens));
    if (grids > 0) spec.memory_bytes += 12 * set.inputs * set.inputs;
  }
  return spec;
}

}  // namespace

PlannedSurvey PlanSensitivity(const Survey& survey, SourceModel& model,
                              const SamplePlanner& samples, const Parts& tokens, JobGraph& graph,
                              const std::vector<std::string>& checks) {
  const Architecture& a = model.architecture();
  const int64_t length = samples.Section(Purpose::kCalibration).tokens();
  PassPlanner passes(
      model, samples, graph, checks,
      survey.samples > 0 ? survey.samples : std::max(kLeastSamples, kDefaultTokens / length));
  std::vector<Unit> units = MainUnits(a);
  std::vector<Parts> entering = {passes.Embed(tokens)};
  for (const Unit& unit : units)
    entering.push_back(passes.Forward(kSourceName, unit, entering.back()));
  units.push_back({.span = Unit::kHead});

  PlannedSurvey planned{std::vector<std::string>(survey.units.size()),
                        passes.Bytes() * units.size()};
  const std::vector<SampleRange> ranges = CutPass(passes.samples(), length);
  Parts gradient;
  for (; !units.empty(); units.pop_back(), entering.pop_back()) {
    const Unit& unit = units.back();
    const TensorShapes tensors = UnitTensors(a, unit);
    const auto add = [&](proto::SensitivityTask task, JobSpec spec, const Parts& hidden,
                         const Parts& after) {
      *task.mutable_weights() = model.Weights(tensors);
      *task.mutable_unit() = ToMessage(unit);
      if (unit.span != Unit::kHead) task.clear_seed();
      AddParts(spec.inputs, "hidden", hidden);
      AddParts(spec.inputs, "gradient", after);
      spec.after = checks;
      spec.source_bytes = model.Bytes(tensors);
      return graph.Add(kSensitivityStage, task, spec);
    };
    const std::string name = std::format("{} of {}", UnitName(a, unit), kSourceName);
    if (const auto found = std::ranges::find(survey.units, unit); found != survey.units.end()) {
      JobSpec spec = Estimate(a, unit, passes.samples(), length, survey.task.grids_size());
      spec.label = "measure " + name;
      planned.keys[found - survey.units.begin()] =
          add(survey.task, spec, entering.back(), gradient);
      if (found == survey.units.begin()) break;
    }
    Parts before;
    for (size_t part = 0; part < ranges.size(); ++part) {
      proto::SensitivityTask task;
      task.set_seed(survey.task.seed() * ranges.size() + part);
      JobSpec spec = Estimate(a, unit, ranges[part].count, length, 0);
      spec.label = PartLabel("differentiate " + name, part, ranges.size());
      spec.transient = true;
      spec.result_bytes = passes.Bytes() / passes.samples() * ranges[part].count;
      before.push_back(add(task, spec, {entering.back()[part]},
                           gradient.empty() ? Parts() : Parts{gradient[part]}));
    }
    gradient = std::move(before);
  }
  return planned;
}

}  // namespace quarry
