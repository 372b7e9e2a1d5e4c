#include "coordinator/plan/eval.h"

#include <algorithm>
#include <format>

#include "base/text.h"
#include "coordinator/plan/parts.h"
#include "model/sizes.h"
#include "stages/messages.h"

namespace quarry {
namespace {

TensorShapes HeadTensors(const Architecture& a) { return UnitTensors(a, {.span = Unit::kHead}); }

// The runtime lays the weights out anew, and holds a window's attention weights.
uint64_t GraphBytes(const Subject& output, const Architecture& a, int64_t tokens) {
  return 2 * output.bytes + sizeof(float) * (kGraphLogits + a.heads * tokens * tokens);
}

}  // namespace

Subject SubjectOf(const ResolvedOutput& output, const Architecture& a) {
  Subject subject{.name = output.planned.name(),
                  .folder = output.planned.assemble_key(),
                  .format = output.planned.format(),
                  .bytes = output.planned.bytes(),
                  .has_mtp = a.has_mtp() && output.scope.has_mtp,
                  .runs = output.scope.runs};
  if (!output.scope.has_embedding) subject.left_out[a.embedding()];
  if (!output.scope.has_head) subject.left_out[a.head()];
  if (const auto head = output.grids.find(a.head_layer); head != output.grids.end()) {
    subject.head_bytes = QuantizedBytes(FromMessage(head->second), a.vocabulary, a.width);
  }
  return subject;
}

EvalPlanner::EvalPlanner(SourceModel& model, const DigestMemo& digests, JobGraph& graph,
                         proto::Plan& plan, const std::vector<std::string>& checks)
    : model_(model),
      a_(model.architecture()),
      graph_(graph),
      plan_(plan),
      passes_(model, graph, checks),
      questions_(model, digests, graph) {}

std::vector<std::string> EvalPlanner::ReadTasks() {
  tasks_ = questions_.AddTasks(*plan_.mutable_recipe()->mutable_eval());
  std::vector<std::string> keys;
  keys.reserve(tasks_.size());
  for (const PlannedTask& task : tasks_) keys.push_back(task.key);
  return keys;
}

void EvalPlanner::AddPassage() {
  if (!plan_.recipe().eval().gate().has_max_source_perplexity()) return;
  plan_.set_passage_key(AddAnswer({}, questions_.AddPassage(), /*passage=*/true));
}

std::string EvalPlanner::Add(const Subject& output, const Parts& tokens) {
  proto::SummarizeTask summary;
  summary.set_run_graph(output.runs);
  const int64_t length = plan_.recipe().eval().tokens();
  JobSpec spec{.label = "score " + output.name,
               .memory_bytes = uint64_t{64} * plan_.recipe().eval().samples() * length};
  // Portion by portion, so that few activations are alive at once.
  size_t part = 0;
  for (const Portion& portion : CutWindows(tokens)) {
    spec.inputs[PartName("scores", part)] = AddScore(output, portion);
    if (output.has_mtp) {
      spec.inputs[PartName("drafts", part)] = AddDraft(output, portion);
      spec.inputs[PartName("source_drafts", part)] = AddDraft({}, portion);
    }
    ++part;
  }
  for (const PlannedTask& task : tasks_) {
    const std::string answers = std::format("answers/{}", summary.tasks_size());
    summary.add_tasks(task.name);
    for (const Portion& portion : task.portions) {
      const std::string input = PartName(answers, portion.settings.part());
      spec.inputs["source_" + input] = AddAnswer({}, portion);
      spec.inputs[input] = AddAnswer(output, portion);
    }
  }
  if (output.runs) {
    plan_.add_notes(
        std::format("eval runs the graph of '{}' in ONNX Runtime; those jobs need the whole model, "
                    "in about {}",
                    output.name, FormatBytes(GraphBytes(output, a_, length))));
  }
  return graph_.Add(kSummarizeStage, summary, spec);
}

std::vector<Portion> EvalPlanner::CutWindows(const Parts& tokens) const {
  const proto::Data& data = plan_.recipe().eval();
  const std::vector<SampleRange> ranges = CutPass(data.samples(), data.tokens());
  std::vector<Portion> portions;
  for (const auto [first, count] : ranges) {
    Portion portion{.samples = count,
                    .tokens = data.tokens(),
                    .suffix = PartLabel("", portions.size(), ranges.size())};
    portion.settings.set_first_sample(first);
    portion.settings.set_samples(count);
    AddParts(portion.inputs, "tokens", tokens);
    portions.push_back(std::move(portion));
  }
  return portions;
}

JobSpec EvalPlanner::HeadSpec(const std::string& what, const Subject& subject,
                              const Portion& portion) {
  boundary_bytes_ = std::max(boundary_bytes_, passes_.HiddenBytes(portion));
  return {.label = std::format("score {} of {}{}", what, subject.name, portion.suffix),
          .inputs = portion.inputs,
          .cost = 2.0 * static_cast<double>(portion.rows() * a_.vocabulary) * a_.width,
          .memory_bytes = 2 * subject.head_bytes + HeadBytes(a_)};
}

std::string EvalPlanner::AddScore(const Subject& output, const Portion& portion) {
  JobSpec spec = HeadSpec("the logits", output, portion);
  spec.cost *= 2;
  spec.memory_bytes += HeadBytes(a_);
  spec.inputs["source_hidden"] = passes_.AddMain({}, portion);
  if (output.runs) {
    for (const Unit& unit : MainUnits(a_)) {
      spec.cost += static_cast<double>(portion.samples) * ForwardCost(a_, unit, portion.tokens);
    }
    spec.memory_bytes = HeadBytes(a_) + GraphBytes(output, a_, portion.tokens);
  } else {
    spec.inputs["hidden"] = passes_.AddMain(output, portion);
  }
  proto::ScoreTask task;
  task.set_run_graph(output.runs);
  *task.mutable_portion() = portion.settings;
  *task.mutable_source() = passes_.Weights({}, HeadTensors(a_), spec.inputs);
  *task.mutable_output() = passes_.Weights(output, HeadTensors(a_), spec.inputs);
  return graph_.Add(kScoreStage, task, spec);
}

std::string EvalPlanner::AddDraft(const Subject& subject, const Portion& portion) {
  JobSpec spec = HeadSpec("the drafts", subject, portion);
  spec.inputs = {{"hidden", passes_.AddMtp(subject, portion, passes_.AddMain(subject, portion))}};
  proto::DraftTask task;
  *task.mutable_weights() =
      passes_.Weights(subject, {{a_.head(), {}}, {kMtpFinalNorm, {}}}, spec.inputs);
  return graph_.Add(kDraftStage, task, spec);
}

std::string EvalPlanner::AddAnswer(const Subject& subject, const Portion& portion, bool passage) {
  JobSpec spec = HeadSpec("the answers", subject, portion);
  if (passage) spec.label = "score " + subject.name + portion.suffix;
  spec.inputs["hidden"] = passes_.AddMain(subject, portion);
  proto::AnswerTask task;
  task.set_part(portion.settings.part());
  task.set_passage(passage);
  *task.mutable_weights() = passes_.Weights(subject, HeadTensors(a_), spec.inputs);
  return graph_.Add(kAnswerStage, task, spec);
}

}  // namespace quarry
