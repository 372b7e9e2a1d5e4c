#include "coordinator/plan/passes.h"

#include <algorithm>
#include <format>

#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {
namespace {

// A part loads the block's weights anew, which this many tokens make worth while.
constexpr int64_t kPartTokens = 8192;

}  // namespace

Parts PassPlanner::Embed(const Pass& pass, const Parts& tokens) {
  Step step{.name = "embedding", .tensors = {{model_.architecture().embedding(), {}}}};
  AddParts(step.inputs, "tokens", tokens);
  return AddStep(pass, std::move(step));
}

Parts PassPlanner::Forward(const Pass& pass, const Unit& unit, const Parts& hidden,
                           const Parts& quantized) {
  const Architecture& a = model_.architecture();
  const int64_t tokens = Samples(pass).tokens();
  Step step{.name = UnitName(a, unit),
            .tensors = UnitTensors(a, unit),
            .hidden = hidden,
            .cost = ForwardCost(a, unit, tokens),
            .memory_bytes = ForwardBytes(a, unit, Ranges(pass).front().count, tokens),
            // What leaves the source's last block serves the eval of every later recipe.
            .kept = pass.purpose == Purpose::kEval && pass.assembled.empty() &&
                    unit.block == a.blocks - 1 && unit.span != Unit::kMixer};
  *step.task.mutable_unit() = ToMessage(unit);
  AddParts(step.inputs, "quantized", quantized);
  return AddStep(pass, std::move(step));
}

Parts PassPlanner::MtpInput(const Pass& pass, const Parts& tokens, const Parts& hidden) {
  const Architecture& a = model_.architecture();
  const int64_t weights = 2 * a.width * a.width;
  Step step{.name = "the MTP block's input",
            .tensors = MtpInputTensors(a),
            .hidden = hidden,
            .cost = 2.0 * static_cast<double>(weights) * Samples(pass).tokens(),
            .memory_bytes = 6 * static_cast<uint64_t>(weights)};
  step.task.set_mtp_input(true);
  AddParts(step.inputs, "tokens", tokens);
  return AddStep(pass, std::move(step));
}

proto::Weights PassPlanner::Weights(const Pass& pass, const TensorShapes& tensors,
                                    JobInputs& inputs) {
  if (pass.assembled.empty()) return model_.Weights(tensors);
  inputs["model"] = pass.assembled;
  TensorShapes lacking = pass.left_out;
  std::erase_if(lacking, [&](const auto& tensor) { return !tensors.contains(tensor.first); });
  proto::Weights weights = model_.Weights(lacking);
  weights.set_format(pass.format);
  return weights;
}

uint64_t PassPlanner::Bytes(Purpose purpose) const {
  const proto::Data& data = samples_.Section(purpose);
  return model_.architecture().width * data.samples() * data.tokens() *
         (purpose == Purpose::kEval ? 4 : 2);
}

const proto::Data& PassPlanner::Samples(const Pass& pass) const {
  return pass.samples ? *pass.samples : samples_.Section(pass.purpose);
}

std::vector<SampleRange> PassPlanner::Ranges(const Pass& pass) const {
  const proto::Data& data = Samples(pass);
  const int64_t slice = SliceSamples(data.tokens());
  return CutSamples(data.samples(),
                    slice * std::max<int64_t>(1, kPartTokens / (slice * data.tokens())));
}

Parts PassPlanner::AddStep(const Pass& pass, Step step) {
  const proto::Data& data = Samples(pass);
  const bool eval = pass.purpose == Purpose::kEval;
  const std::string label =
      std::format("{} {} of {}", eval ? "eval" : "cache", step.name, pass.subject);
  proto::ForwardTask& task = step.task;
  *task.mutable_weights() = Weights(pass, step.tensors, step.inputs);
  // Of the embedding, only a few rows are read.
  step.tensors.erase(model_.architecture().embedding());
  const uint64_t source_bytes = model_.Bytes(step.tensors);

  Parts parts;
  const std::vector<SampleRange> ranges = Ranges(pass);
  for (const SampleRange& range : ranges) {
    JobInputs inputs = step.inputs;
    if (!step.hidden.empty()) AddParts(inputs, "hidden", {step.hidden.at(parts.size())});
    if (!task.has_unit()) {
      task.set_first_sample(range.first);
      task.set_samples(range.count);
    }
    const uint64_t bytes =
        model_.architecture().width * data.tokens() * range.count * (eval ? 4 : 2);
    parts.push_back(graph_.Add(eval ? kEvalStage : kCacheInputsStage, task,
                               {.label = PartLabel(label, parts.size(), ranges.size()),
                                .inputs = std::move(inputs),
                                .after = checks_,
                                .transient = !step.kept,
                                .cost = step.cost * range.count + CopyCost(bytes),
                                .memory_bytes = step.memory_bytes,
                                .result_bytes = bytes,
                                .source_bytes = source_bytes}));
  }
  return parts;
}

}  // namespace quarry
