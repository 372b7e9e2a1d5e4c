#include "coordinator/plan/passes.h"

#include <algorithm>
#include <format>

namespace quarry {
namespace {

// A part loads the block's weights anew, which this many tokens make worth while.
constexpr int64_t kPartTokens = 8192;

}  // namespace

Parts PassPlanner::Embed(const Pass& pass, const Parts& tokens) {
  return AddStep(pass, {},
                 [&](size_t, SampleRange range, proto::ForwardTask& task, JobInputs& inputs) {
                   task.set_first_sample(range.first);
                   task.set_samples(range.count);
                   AddParts(inputs, "tokens", tokens);
                 });
}

Parts PassPlanner::Forward(const Pass& pass, int64_t block, const Parts& hidden,
                           const std::string& quantized) {
  return AddStep(pass, block,
                 [&](size_t part, SampleRange, proto::ForwardTask& task, JobInputs& inputs) {
                   task.set_block(block);
                   AddParts(inputs, "hidden", {hidden.at(part)});
                   if (!quantized.empty()) inputs["quantized"] = quantized;
                 });
}

proto::Weights PassPlanner::Weights(const Pass& pass, const TensorShapes& tensors,
                                    JobInputs& inputs) {
  if (pass.assembled.empty()) return model_.Weights(tensors);
  inputs["model"] = pass.assembled;
  proto::Weights weights = model_.Weights({});
  weights.set_format(pass.format);
  return weights;
}

uint64_t PassPlanner::Bytes(Purpose purpose) const {
  const proto::Data& data = samples_.Section(purpose);
  return model_.architecture().width * data.samples() * data.tokens() *
         (purpose == Purpose::kEval ? 4 : 2);
}

Parts PassPlanner::AddStep(const Pass& pass, std::optional<int64_t> block,
                           const Complete& complete) {
  const Architecture& a = model_.architecture();
  const proto::Data& data = samples_.Section(pass.purpose);
  const bool eval = pass.purpose == Purpose::kEval;
  const std::string label =
      std::format("{} {} of {}", eval ? "eval" : "cache",
                  block ? std::format("block {}", *block) : "embedding", pass.subject);
  // What leaves the source's last block serves the eval of every later recipe.
  const bool kept = eval && pass.assembled.empty() && block == a.blocks - 1;
  JobInputs shared;
  proto::ForwardTask task;
  *task.mutable_weights() =
      Weights(pass, block ? BlockTensors(a, *block) : TensorShapes{{a.embedding, {}}}, shared);

  Parts parts;
  const int64_t slice = SliceSamples(data.tokens());
  const std::vector<SampleRange> ranges = CutSamples(
      data.samples(), slice * std::max<int64_t>(1, kPartTokens / (slice * data.tokens())));
  for (const SampleRange& range : ranges) {
    JobInputs inputs = shared;
    complete(parts.size(), range, task, inputs);
    const uint64_t bytes = Bytes(pass.purpose) / data.samples() * range.count;
    const double work = block ? ForwardCost(a, data.tokens()) * range.count : 0;
    parts.push_back(graph_.Add(eval ? kEvalStage : kCacheInputsStage, task,
                               {.label = PartLabel(label, parts.size(), ranges.size()),
                                .inputs = std::move(inputs),
                                .after = checks_,
                                .transient = !kept,
                                .cost = work + CopyCost(bytes),
                                .memory_bytes = 6 * BlockWeights(a) + SliceBytes(a, data.tokens()),
                                .result_bytes = bytes}));
  }
  return parts;
}

}  // namespace quarry
