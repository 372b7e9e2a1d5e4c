#include "coordinator/plan/planner.h"

#include <algorithm>
#include <format>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/passes.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/source_model.h"
#include "coordinator/plan/tuning.h"
#include "coordinator/run_graph.h"
#include "stages/messages.h"

namespace quarry {
namespace {

class Planner {
 public:
  Planner(const proto::Recipe& recipe, const std::optional<fs::path>& home)
      : digests_(home),
        graph_(plan_, home.value_or("")),
        model_(recipe.model(), digests_, graph_),
        architecture_(model_.architecture()),
        recipe_(*plan_.mutable_recipe() = recipe),
        samples_(recipe_, model_, digests_, graph_),
        passes_(model_, samples_, graph_, checks_) {
    recipe_.set_model(model_.name());
    std::vector<std::string> notes;
    outputs_ = ResolveOutputs(recipe_, model_.checkpoint(), notes);
    NoteOddTensors(notes);
    plan_.mutable_notes()->Add(notes.begin(), notes.end());
  }

  proto::Plan Build() && {
    const bool calibrates = std::ranges::any_of(
        outputs_, [](const ResolvedOutput& output) { return output.method->reads_hidden; });
    // Faults in the data or the weights should show before hours are spent, the cheapest first.
    if (calibrates && recipe_.calibration().data() != "self") {
      checks_.push_back(Samples(Purpose::kCalibration).front());
    }
    if (!recipe_.skip_eval() && recipe_.eval().data() != "self") {
      checks_.push_back(Samples(Purpose::kEval).front());
    }
    AddChecks();

    const std::vector<JobInputs> packed =
        TuningPlanner(recipe_, model_, passes_, graph_, checks_,
                      calibrates ? Samples(Purpose::kCalibration) : Parts())
            .Add(outputs_);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (const uint32_t chain = outputs_[i].planned.quantize().chain();
          chain < architecture_.blocks) {
        plan_.set_chain(std::max(plan_.chain(), chain * (architecture_.experts.count > 0 ? 2 : 1)));
      }
      AddAssembly(outputs_[i], packed[i]);
      if (!recipe_.skip_eval()) AddEval(outputs_[i]);
      *plan_.add_outputs() = outputs_[i].planned;
    }

    plan_.set_boundary_bytes(std::max(calibrates ? passes_.Bytes(Purpose::kCalibration) : 0,
                                      recipe_.skip_eval() ? 0 : passes_.Bytes(Purpose::kEval)));
    std::vector<const proto::Job*> jobs;
    for (const proto::Job& job : plan_.jobs()) {
      jobs.push_back(&job);
      plan_.set_memory_bytes(std::max(plan_.memory_bytes(), job.memory_bytes()));
    }
    plan_.set_disk_bytes(EstimateDisk(plan_, jobs));
    return std::move(plan_);
  }

 private:
  Parts Samples(Purpose purpose) { return samples_.Add(purpose, checks_); }

  void NoteOddTensors(std::vector<std::string>& notes) const {
    const auto has = [&](const std::string& prefix) {
      const auto next = model_.tensors().lower_bound(prefix);
      return next != model_.tensors().end() && next->first.starts_with(prefix);
    };
    if (has(std::format("{}layers.{}.", architecture_.prefix, architecture_.blocks))) {
      notes.push_back(std::format(
          "the checkpoint has blocks beyond the {} of config.json; they are copied unchanged",
          architecture_.blocks));
    }
    if (has("mtp.") && !architecture_.has_mtp()) {
      notes.emplace_back("the MTP head is of a kind that cannot be tuned; it is copied unchanged");
    }
    if (!has("mtp.") && model_.config().announces_mtp) {
      notes.emplace_back(
          "config.json announces an MTP head that the checkpoint lacks; the outputs' configs say "
          "that there is none");
    }
  }

  void AddChecks() {
    std::map<std::string, TensorShapes> files;
    for (const auto& [name, shape] : ModelTensors(architecture_)) files[model_.FileOf(name)][name];
    const std::vector<std::string> earlier = checks_;
    for (const auto& [file, tensors] : files) {
      proto::CheckTask task;
      *task.mutable_weights() = model_.Weights(tensors);
      while (task.weights().files(task.file()).name() != file) task.set_file(task.file() + 1);
      const uint64_t bytes = model_.Bytes(tensors);
      checks_.push_back(graph_.Add(kCheckStage, task,
                                   {.label = "check " + file,
                                    .after = earlier,
                                    .cost = CopyCost(bytes),
                                    .source_bytes = bytes}));
    }
  }

  uint64_t PackedBytes(const ResolvedOutput& output, const std::string& layer) const {
    const std::string weight =
        layer == architecture_.head_layer ? architecture_.head() : layer + ".weight";
    const std::vector<int64_t>& shape = model_.tensors().at(weight).type.shape;
    return output.format->PackedBytes(output.layout, FromMessage(output.grids.at(layer)), shape[0],
                                      shape[1]);
  }

  void AddAssembly(ResolvedOutput& output, const JobInputs& packed) {
    TensorShapes kept;
    for (const auto& [name, tensor] : model_.tensors()) kept[name];
    proto::AssembleTask task;
    task.set_format(output.format->name());
    task.set_format_version(output.format->version());
    task.set_layout(output.layout);
    *task.mutable_layers() = output.grids;
    *task.mutable_source() = model_.Weights(kept);
    uint64_t bytes = 0;
    for (const auto& [layer, grid] : output.grids) {
      bytes += PackedBytes(output, layer);
      kept.erase(layer + ".weight");
    }
    bytes += model_.Bytes(kept);
    for (const std::string& name : model_.folder().names) {
      if (IsSideFile(name)) bytes += (*task.add_files() = model_.File(name)).size();
    }
    output.planned.set_bytes(bytes);
    output.planned.set_assemble_key(graph_.Add(kAssembleStage, task,
                                               {.label = "assemble " + output.planned.name(),
                                                .inputs = packed,
                                                .cost = CopyCost(bytes),
                                                .result_bytes = bytes,
                                                .source_bytes = model_.Bytes(kept)}));
  }

  // Returns what leaves the last block.
  Parts AddPass(const Pass& pass, const Parts& tokens) {
    Parts hidden = passes_.Embed(pass, tokens);
    for (const Unit& unit : MainUnits(architecture_)) hidden = passes_.Forward(pass, unit, hidden);
    return hidden;
  }

  void AddEval(ResolvedOutput& resolved) {
    proto::PlannedOutput& output = resolved.planned;
    const Pass source{Purpose::kEval, "the source"};
    const Pass packed{Purpose::kEval, output.name(), output.assemble_key(), output.format()};
    const Parts tokens = Samples(Purpose::kEval);
    JobInputs inputs;
    AddParts(inputs, "tokens", tokens);
    AddParts(inputs, "source_hidden", AddPass(source, tokens));
    AddParts(inputs, "hidden", AddPass(packed, tokens));
    const TensorShapes head = UnitTensors(architecture_, {.span = Unit::kHead});
    proto::ScoreTask task;
    *task.mutable_source() = passes_.Weights(source, head, inputs);
    *task.mutable_output() = passes_.Weights(packed, head, inputs);
    const double cost = 4.0 * recipe_.eval().samples() * recipe_.eval().tokens() *
                        static_cast<double>(architecture_.vocabulary * architecture_.width);
    const std::string& layer = architecture_.head_layer;
    const uint64_t memory = resolved.grids.contains(layer) ? 2 * PackedBytes(resolved, layer) : 0;
    output.set_score_key(graph_.Add(kScoreStage, task,
                                    {.label = "score " + output.name(),
                                     .inputs = inputs,
                                     .cost = cost,
                                     .memory_bytes = memory}));
  }

  proto::Plan plan_;
  DigestMemo digests_;
  JobGraph graph_;
  SourceModel model_;
  const Architecture& architecture_;
  proto::Recipe& recipe_;
  SamplePlanner samples_;
  // The jobs that any computation waits for.
  std::vector<std::string> checks_;
  PassPlanner passes_;
  std::vector<ResolvedOutput> outputs_;
};

}  // namespace

proto::Plan MakePlan(const proto::Recipe& recipe, const std::optional<fs::path>& home) {
  return Planner(recipe, home).Build();
}

bool IsCurrent(const proto::Plan& plan) {
  return std::ranges::all_of(plan.jobs(), [](const proto::Job& job) {
    const StageDescription stage{job.stage(), job.stage_version()};
    if (proto::TuneTask task; stage == kTuneStage && task.ParseFromString(job.settings())) {
      return task.method_version() == FindMethod(task.method()).version;
    }
    if (proto::PackTask task; stage == kPackStage && task.ParseFromString(job.settings())) {
      return task.format_version() == FindFormat(task.format()).version();
    }
    return std::ranges::find(kStages, stage) != kStages.end();
  });
}

}  // namespace quarry
