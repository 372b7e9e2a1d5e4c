#include "coordinator/plan/tuning.h"

#include <algorithm>
#include <format>

#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {

TuningPlanner::TuningPlanner(const proto::Recipe& recipe, SourceModel& model, PassPlanner& passes,
                             JobGraph& graph, const std::vector<std::string>& checks, Parts tokens)
    : recipe_(recipe),
      model_(model),
      architecture_(model.architecture()),
      passes_(passes),
      graph_(graph),
      checks_(checks),
      tokens_(std::move(tokens)),
      units_(MainUnits(architecture_)),
      main_units_(units_.size()) {
  std::ranges::copy(MtpUnits(architecture_), std::back_inserter(units_));
}

Parts TuningPlanner::Entering(size_t unit) {
  if (unit == 0) return passes_.Embed(tokens_);
  if (unit == main_units_) return passes_.MtpInput(tokens_, Leaving(unit - 1));
  return Leaving(unit - 1);
}

Parts TuningPlanner::Leaving(size_t unit) {
  while (leaving_.size() <= unit) {
    const size_t next = leaving_.size();
    leaving_.push_back(passes_.Forward(kSourceName, units_[next], Entering(next)));
  }
  return leaving_[unit];
}

bool TuningPlanner::BeginsChain(const ResolvedOutput& output, size_t unit) const {
  if (unit == 0 || unit == main_units_ || unit == units_.size()) return true;
  if (output.method->weighs) return true;
  const uint32_t chain = output.planned.quantize().chain();
  return chain > 0 && units_[unit].span != Unit::kExperts && units_[unit].block % chain == 0;
}

std::vector<std::vector<TunedLayers>> TuningPlanner::Add(
    const std::vector<ResolvedOutput>& outputs) {
  std::vector<Parts> hidden(outputs.size());
  std::vector<std::vector<TunedLayers>> all(outputs.size());
  for (size_t u = 0; u < units_.size(); ++u) {
    const bool is_block = units_[u].span != Unit::kExperts;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ResolvedOutput& output = outputs[i];
      const MethodDescription& method = *output.method;
      const auto tunes = [&](const Unit& unit) { return !CutLayers(output, unit).empty(); };
      if (u >= main_units_ && std::ranges::none_of(MtpUnits(architecture_), tunes)) continue;
      if (method.reads_hidden && BeginsChain(output, u)) hidden[i] = Entering(u);
      JobInputs inputs;
      AddParts(inputs, "hidden", hidden[i]);
      if (is_block && tunes(units_[u])) {
        if (method.reads_clean) AddParts(inputs, "clean", Entering(u));
        if (method.reads_target) AddParts(inputs, "target", Leaving(u));
      }
      const Parts tuned = AddUnit(output, units_[u], inputs, all[i]);
      if (!method.reads_hidden || BeginsChain(output, u + 1)) continue;
      hidden[i] = passes_.Forward(output.planned.name(), units_[u], hidden[i], tuned);
      const bool refines = method.passes > 0 && output.planned.quantize().iterations() > 0;
      if (is_block && !tuned.empty() && !refines) {
        graph_.SetByProducts(tuned.front(), hidden[i]);
      }
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].grids.contains(architecture_.head_layer) || outputs[i].method->weighs) continue;
    JobInputs inputs;
    if (outputs[i].method->reads_hidden) AddParts(inputs, "hidden", Leaving(main_units_ - 1));
    AddUnit(outputs[i], {.span = Unit::kHead}, inputs, all[i]);
  }
  return all;
}

std::vector<LayerGrids> TuningPlanner::CutLayers(const ResolvedOutput& output,
                                                 const Unit& unit) const {
  if (Encodes(output) && !output.method->weighs) return {};
  const Architecture& a = architecture_;
  const std::vector<LayerSet> sets = LayerSets(a, unit);
  const int64_t jobs = unit.span == Unit::kExperts ? ExpertJobs(a, unit.block) : 1;
  // The shared expert has one more, as it takes every token.
  std::vector<LayerGrids> cut(jobs + 1);
  for (int64_t set = 0; set < std::ssize(sets); ++set) {
    LayerGrids& own = cut[sets[set].routed ? set / 2 * jobs / a.experts.count : jobs];
    for (const Layer& layer : sets[set].layers) {
      if (output.grids.contains(layer.name)) own[layer.name] = output.grids.at(layer.name);
    }
  }
  std::erase_if(cut, [](const LayerGrids& grids) { return grids.empty(); });
  return cut;
}

Parts TuningPlanner::AddUnit(const ResolvedOutput& output, const Unit& unit,
                             const JobInputs& inputs, std::vector<TunedLayers>& all) {
  const std::vector<LayerGrids> cut = CutLayers(output, unit);
  if (cut.empty()) return {};
  const proto::Quantize& settings = output.planned.quantize();
  const proto::Data& data = recipe_.calibration();
  const TensorShapes tensors = UnitTensors(architecture_, unit);
  proto::TuneTask task;
  *task.mutable_weights() = model_.Weights(tensors);
  *task.mutable_unit() = ToMessage(unit);
  task.set_method(output.method->name);
  task.set_method_version(output.method->version);
  if (settings.iterations() > 0 && unit.span != Unit::kHead) {
    task.set_iterations(settings.iterations());
    task.set_batch_size(std::min(settings.batch_size(), data.samples()));
    task.set_seed(recipe_.seed());
  }
  const Workload work{data.samples(), data.tokens(), task.iterations(), task.batch_size()};
  const std::vector<LayerSet> sets = LayerSets(architecture_, unit);

  Parts tuned;
  for (const LayerGrids& grids : cut) {
    *task.mutable_layers() = grids;
    const std::string label =
        PartLabel(std::format("{} of {}", UnitName(architecture_, unit), output.planned.name()),
                  tuned.size(), cut.size());
    const TuningEstimate estimate =
        EstimateTuning(*output.method, architecture_, unit, SetGrids(sets, grids), work);
    const JobSpec spec{.label = "tune " + label,
                       .inputs = inputs,
                       .after = checks_,
                       .cost = estimate.cost,
                       .memory_bytes = estimate.memory_bytes,
                       .result_bytes = estimate.result_bytes,
                       .scratch_bytes = estimate.scratch_bytes,
                       .source_bytes = model_.Bytes(tensors) / cut.size()};
    if (output.scope.rounds_units && !output.method->reads_hidden && cut.size() == 1 &&
        unit.block < architecture_.blocks) {
      all.push_back({unit, grids, "", label, task, spec});
      break;
    }
    tuned.push_back(graph_.Add(kTuneStage, task, spec));
    all.push_back({unit, grids, tuned.back(), label});
  }
  return tuned;
}

}  // namespace quarry
