#include "coordinator/plan/eval_passes.h"

#include <algorithm>
#include <format>

#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {
namespace {

// Storing a job's activations would take longer than computing with far fewer weights.
constexpr int64_t kJobWeights = 1 << 25;

}  // namespace

std::string EvalPasses::AddMain(const Subject& subject, const Portion& portion) {
  std::string hidden;
  std::vector<Unit> units;
  int64_t weights = 0;
  for (const Unit& unit : MainUnits(a_)) {
    if (weights >= kJobWeights) {
      hidden = AddJob(subject, portion, std::exchange(units, {}), hidden);
      weights = 0;
    }
    units.push_back(unit);
    weights += UnitWeights(a_, unit);
  }
  return AddJob(subject, portion, units, hidden);
}

std::string EvalPasses::AddMtp(const Subject& subject, const Portion& portion,
                               const std::string& hidden) {
  return AddJob(subject, portion, MtpUnits(a_), hidden);
}

proto::Weights EvalPasses::Weights(const Subject& subject, const TensorShapes& tensors,
                                   JobInputs& inputs) {
  if (subject.folder.empty()) return model_.Weights(tensors);
  inputs["model"] = subject.folder;
  TensorShapes lacking = subject.left_out;
  std::erase_if(lacking, [&](const auto& tensor) { return !tensors.contains(tensor.first); });
  proto::Weights weights = model_.Weights(lacking);
  weights.set_format(subject.format);
  return weights;
}

uint64_t EvalPasses::HiddenBytes(const Portion& portion) const {
  return sizeof(float) * a_.width * portion.rows();
}

std::string EvalPasses::AddJob(const Subject& subject, const Portion& portion,
                               const std::vector<Unit>& units, const std::string& hidden) {
  proto::EvalTask task;
  *task.mutable_portion() = portion.settings;
  task.set_mtp(units.front().block == a_.blocks);
  // What leaves the source's last block serves the KL of every later output.
  const bool kept = subject.folder.empty() && portion.settings.samples() > 0 &&
                    units.back() == MainUnits(a_).back();
  const std::string span = units.size() == 1 ? UnitName(a_, units.front())
                                             : std::format("{} to {}", UnitName(a_, units.front()),
                                                           UnitName(a_, units.back()));
  JobSpec spec{.label = std::format("eval {} of {}{}", span, subject.name, portion.suffix),
               .inputs = portion.inputs,
               .after = checks_,
               .transient = !kept,
               .cost = CopyCost(HiddenBytes(portion)),
               .result_bytes = HiddenBytes(portion)};
  if (!hidden.empty()) spec.inputs["hidden"] = hidden;

  TensorShapes tensors;
  if (task.mtp()) {
    tensors = MtpInputTensors(a_);
    spec.memory_bytes = 12 * a_.width * a_.width;
  }
  for (const Unit& unit : units) {
    *task.add_units() = ToMessage(unit);
    tensors.merge(UnitTensors(a_, unit));
    spec.cost += static_cast<double>(portion.samples) * ForwardCost(a_, unit, portion.tokens);
    spec.memory_bytes =
        std::max(spec.memory_bytes, ForwardBytes(a_, unit, portion.samples, portion.tokens));
  }
  // Of the embedding, only a few rows are read.
  tensors.erase(a_.embedding());
  spec.source_bytes = model_.Bytes(tensors);
  if (hidden.empty() || task.mtp()) tensors[a_.embedding()];
  *task.mutable_weights() = Weights(subject, tensors, spec.inputs);
  return graph_.Add(kEvalStage, task, spec);
}

}  // namespace quarry
