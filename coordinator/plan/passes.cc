#include "coordinator/plan/passes.h"

#include <format>

#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {

Parts PassPlanner::Embed(const Parts& tokens) {
  Step step{.name = "embedding", .tensors = {{model_.architecture().embedding(), {}}}};
  AddParts(step.inputs, "tokens", tokens);
  return AddStep(kSourceName, std::move(step));
}

Parts PassPlanner::Forward(const std::string& subject, const Unit& unit, const Parts& hidden,
                           const Parts& quantized) {
  const Architecture& a = model_.architecture();
  Step step{
      .name = UnitName(a, unit),
      .tensors = UnitTensors(a, unit),
      .hidden = hidden,
      .cost = ForwardCost(a, unit, tokens()),
      .memory_bytes = ForwardBytes(a, unit, CutPass(samples(), tokens()).front().count, tokens())};
  *step.task.mutable_unit() = ToMessage(unit);
  AddParts(step.inputs, "quantized", quantized);
  return AddStep(subject, std::move(step));
}

Parts PassPlanner::MtpInput(const Parts& tokens, const Parts& hidden) {
  const Architecture& a = model_.architecture();
  const int64_t weights = 2 * a.width * a.width;
  Step step{.name = "the MTP block's input",
            .tensors = MtpInputTensors(a),
            .hidden = hidden,
            .cost = 2.0 * static_cast<double>(weights) * data().tokens(),
            .memory_bytes = 6 * static_cast<uint64_t>(weights)};
  step.task.set_mtp_input(true);
  AddParts(step.inputs, "tokens", tokens);
  return AddStep(kSourceName, std::move(step));
}

uint64_t PassPlanner::Bytes() const {
  return model_.architecture().width * samples() * tokens() * 2;
}

Parts PassPlanner::AddStep(const std::string& subject, Step step) {
  const std::string label = std::format("cache {} of {}", step.name, subject);
  proto::ForwardTask& task = step.task;
  *task.mutable_weights() = model_.Weights(step.tensors);
  // Of the embedding, only a few rows are read.
  step.tensors.erase(model_.architecture().embedding());
  const uint64_t source_bytes = model_.Bytes(step.tensors);

  Parts parts;
  const std::vector<SampleRange> ranges = CutPass(samples(), tokens());
  for (const SampleRange& range : ranges) {
    JobInputs inputs = step.inputs;
    if (!step.hidden.empty()) AddParts(inputs, "hidden", {step.hidden.at(parts.size())});
    if (!task.has_unit()) {
      task.set_first_sample(range.first);
      task.set_samples(range.count);
    }
    const uint64_t bytes = Bytes() / samples() * range.count;
    parts.push_back(graph_.Add(kCacheInputsStage, task,
                               {.label = PartLabel(label, parts.size(), ranges.size()),
                                .inputs = std::move(inputs),
                                .after = checks_,
                                .transient = true,
                                .cost = step.cost * range.count + CopyCost(bytes),
                                .memory_bytes = step.memory_bytes,
                                .result_bytes = bytes,
                                .source_bytes = source_bytes}));
  }
  return parts;
}

}  // namespace quarry
