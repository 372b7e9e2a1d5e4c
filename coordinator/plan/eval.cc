#include "coordinator/plan/eval.h"

#include <format>

#include "base/error.h"
#include "base/text.h"
#include "model/sizes.h"
#include "proto/eval.pb.h"
#include "stages/messages.h"

namespace quarry {

Parts EvalPlanner::AddPass(const Pass& pass, const Parts& tokens) {
  Parts hidden = passes_.Embed(pass, tokens);
  for (const Unit& unit : MainUnits(model_.architecture())) {
    hidden = passes_.Forward(pass, unit, hidden);
  }
  return hidden;
}

Pass EvalPlanner::PassOf(const ResolvedOutput& output) const {
  const proto::PlannedOutput& planned = output.planned;
  Pass pass{Purpose::kEval, planned.name(), planned.assemble_key(), planned.format()};
  if (!output.scope.has_embedding) pass.left_out[model_.architecture().embedding()];
  if (!output.scope.has_head) pass.left_out[model_.architecture().head()];
  return pass;
}

void EvalPlanner::AddPassage(const std::vector<std::string>& checks) {
  constexpr int64_t kPassageTokens = 512;
  if (!plan_.recipe().eval().gate().has_max_source_perplexity()) return;
  if (!model_.folder().Has("tokenizer.json")) {
    throw InputError("eval.gate.max_source_perplexity needs the model's tokenizer.json; add it");
  }
  const Architecture& a = model_.architecture();
  proto::PassageTask passage;
  *passage.mutable_tokenizer() = model_.File("tokenizer.json");
  passage.set_vocabulary(a.vocabulary);
  passage.set_most_tokens(std::min(kPassageTokens, model_.config().max_positions));
  const Parts tokens = {
      graph_.Add(kPassageStage, passage, {.label = "tokenize the passage", .after = checks})};

  proto::Data samples;
  samples.set_samples(1);
  samples.set_tokens(passage.most_tokens());
  const Pass pass{
      .purpose = Purpose::kEval, .subject = "the source on the passage", .samples = samples};
  JobSpec spec{.label = "score " + pass.subject,
               .cost = 2.0 * samples.tokens() * static_cast<double>(a.vocabulary * a.width)};
  AddParts(spec.inputs, "tokens", tokens);
  AddParts(spec.inputs, "source_hidden", AddPass(pass, tokens));
  proto::ScoreTask task;
  *task.mutable_source() =
      passes_.Weights(pass, UnitTensors(a, {.span = Unit::kHead}), spec.inputs);
  plan_.set_passage_key(graph_.Add(kScoreStage, task, spec));
}

void EvalPlanner::Add(ResolvedOutput& output, const Parts& tokens) {
  const Architecture& a = model_.architecture();
  const proto::Data& data = plan_.recipe().eval();
  const Pass source{Purpose::kEval, "the source"};
  const Pass packed = PassOf(output);
  JobSpec spec{
      .label = "score " + packed.subject,
      .cost = 4.0 * data.samples() * data.tokens() * static_cast<double>(a.vocabulary * a.width)};
  AddParts(spec.inputs, "tokens", tokens);
  AddParts(spec.inputs, "source_hidden", AddPass(source, tokens));

  proto::ScoreTask task;
  if (output.scope.runs) {
    task.set_run_graph(true);
    for (const Unit& unit : MainUnits(a))
      spec.cost += data.samples() * ForwardCost(a, unit, data.tokens());
    // The runtime lays the weights out anew, and gives all of a sample's logits at once.
    spec.memory_bytes = 2 * output.planned.bytes() +
                        sizeof(float) * data.tokens() * (a.vocabulary + a.heads * data.tokens());
    plan_.add_notes(
        std::format("eval runs the graph of '{}' in ONNX Runtime; that one job needs the whole "
                    "model, in about {}",
                    packed.subject, FormatBytes(spec.memory_bytes)));
  } else {
    AddParts(spec.inputs, "hidden", AddPass(packed, tokens));
    if (const auto head = output.grids.find(a.head_layer); head != output.grids.end()) {
      spec.memory_bytes = 2 * QuantizedBytes(FromMessage(head->second), a.vocabulary, a.width);
    }
  }
  const TensorShapes head = UnitTensors(a, {.span = Unit::kHead});
  *task.mutable_source() = passes_.Weights(source, head, spec.inputs);
  *task.mutable_output() = passes_.Weights(packed, head, spec.inputs);
  output.planned.set_score_key(graph_.Add(kScoreStage, task, spec));
}

}  // namespace quarry
