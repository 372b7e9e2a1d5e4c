#include "coordinator/plan/planner.h"

#include <algorithm>
#include <format>

#include "coordinator/plan/budget.h"
#include "coordinator/plan/eval.h"
#include "coordinator/plan/folders.h"
#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/passes.h"
#include "coordinator/plan/publish.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/sensitivity.h"
#include "coordinator/plan/source_model.h"
#include "coordinator/plan/tuning.h"
#include "coordinator/roster.h"
#include "coordinator/run_graph.h"
#include "stages/abilities.h"

namespace quarry {
namespace {

class Planner final : OutputJobs {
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
    PrepareGate(recipe_, architecture_);
    if (recipe_.compare().empty()) outputs_ = ResolveOutputs(recipe_, model_.checkpoint(), notes_);
  }

  proto::Plan Build(const JobResults& results) && {
    const bool calibrates = std::ranges::any_of(outputs_, [](const ResolvedOutput& output) {
      return output.method->reads_hidden || output.planned.quantize().has_target();
    });
    // Faults in the data or the weights should show before hours are spent, the cheapest first.
    if (calibrates) samples_.AddToChecks(Purpose::kCalibration, checks_);
    if (!recipe_.skip_eval()) samples_.AddToChecks(Purpose::kEval, checks_);
    EvalPlanner scores(model_, digests_, graph_, plan_, checks_);
    if (!recipe_.skip_eval()) std::ranges::copy(scores.ReadTasks(), std::back_inserter(checks_));
    AddChecks();
    for (const ResolvedOutput& output : outputs_) {
      std::ranges::copy(output.format->PlanChecks(output, *this), std::back_inserter(checks_));
    }
    SpendBudgets(results);
    std::vector<std::string> notes(notes_.begin(), notes_.end());
    if (!outputs_.empty()) NoteOddTensors(notes);
    plan_.mutable_notes()->Add(notes.begin(), notes.end());
    scores.AddPassage();

    const std::vector<std::vector<TunedLayers>> tuned =
        TuningPlanner(recipe_, model_, passes_, graph_, checks_,
                      calibrates ? Samples(Purpose::kCalibration) : Parts())
            .Add(outputs_);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (const uint32_t chain = outputs_[i].planned.quantize().chain();
          chain < architecture_.blocks) {
        plan_.set_chain(std::max(plan_.chain(), chain * (architecture_.experts.count > 0 ? 2 : 1)));
      }
      const PlannedFolder folder = outputs_[i].format->Plan(outputs_[i], tuned[i], *this);
      outputs_[i].planned.set_assemble_key(folder.key);
      outputs_[i].planned.set_bytes(folder.bytes);
      if (!outputs_[i].method->weighs) outputs_[i].planned.set_tuning(NumberTuning(tuned[i]));
      if (!recipe_.skip_eval()) {
        outputs_[i].planned.set_score_key(
            scores.Add(SubjectOf(outputs_[i], architecture_), Samples(Purpose::kEval)));
      }
    }

    if (outputs_.empty()) AddFolders(scores);
    PlanPublishing(outputs_, model_, graph_, plan_);
    for (const ResolvedOutput& output : outputs_) *plan_.add_outputs() = output.planned;

    plan_.set_boundary_bytes(std::max(calibrates ? passes_.Bytes() : 0, scores.boundary_bytes()));
    std::vector<const proto::Job*> jobs;
    for (const proto::Job& job : plan_.jobs()) {
      jobs.push_back(&job);
      plan_.set_memory_bytes(std::max(plan_.memory_bytes(), job.memory_bytes()));
    }
    plan_.set_disk_bytes(EstimateDisk(plan_, jobs));
    return std::move(plan_);
  }

 private:
  const Checkpoint& checkpoint() const override { return model_.checkpoint(); }
  proto::Weights Weights(const TensorShapes& tensors) override { return model_.Weights(tensors); }
  uint64_t Bytes(const TensorShapes& tensors) const override { return model_.Bytes(tensors); }

  std::vector<proto::SourceFile> SideFiles() override {
    std::vector<proto::SourceFile> files;
    for (const std::string& name : model_.folder().names) {
      if (IsSideFile(name)) files.push_back(model_.File(name));
    }
    return files;
  }

  bool evaluates() const override { return !recipe_.skip_eval(); }

  std::string Add(const StageDescription& stage, const google::protobuf::Message& settings,
                  JobSpec spec) override {
    spec.after = checks_;
    return graph_.Add(stage, settings, spec);
  }

  Parts Samples(Purpose purpose) { return samples_.Add(purpose, checks_); }

  void SpendBudgets(const JobResults& results) {
    std::vector<std::pair<ResolvedOutput*, BudgetPlanner>> budgets;
    for (ResolvedOutput& output : outputs_) {
      if (!output.planned.quantize().has_target()) continue;
      budgets.emplace_back(&output, BudgetPlanner(recipe_, output, *this, notes_));
    }
    if (budgets.empty()) return;
    const Parts tokens = Samples(Purpose::kCalibration);
    // The plan that follows leaves these jobs out, as they would upset its order.
    proto::Plan aside;
    JobGraph unlisted(aside, "");
    const auto measure = [&](const BudgetPlanner& budget, JobGraph& graph) {
      return PlanSensitivity(budget.survey(), model_, samples_, tokens, graph, checks_);
    };
    const bool is_measured = std::ranges::all_of(budgets, [&](const auto& own) {
      return std::ranges::all_of(measure(own.second, unlisted).keys,
                                 [&](const std::string& key) { return results.contains(key); });
    });
    std::set<std::string> awaited;
    for (auto& [output, budget] : budgets) {
      const PlannedSurvey survey = measure(budget, is_measured ? unlisted : graph_);
      std::vector<proto::JobResult> measured;
      if (is_measured) {
        for (const std::string& key : survey.keys) measured.push_back(results.at(key));
      } else {
        awaited.insert_range(survey.keys);
        plan_.set_held_bytes(plan_.held_bytes() + survey.held_bytes);
      }
      *output = budget.Spend(measured, notes_);
    }
    plan_.mutable_awaited_keys()->Add(awaited.begin(), awaited.end());
  }

  void AddFolders(EvalPlanner& scores) {
    const std::vector<Subject> subjects = AdoptFolders(model_, digests_, graph_, plan_);
    for (const Subject& subject : subjects) checks_.push_back(subject.folder);
    for (const Subject& subject : subjects) {
      proto::PlannedOutput& output = *plan_.add_outputs();
      output.set_name(subject.name);
      output.set_format(subject.format);
      output.set_assemble_key(subject.folder);
      output.set_bytes(subject.bytes);
      output.set_score_key(scores.Add(subject, Samples(Purpose::kEval)));
      *output.mutable_gate() = recipe_.eval().gate();
    }
  }

  // Formats differ on the head and the MTP block, so only the main blocks count.
  uint32_t NumberTuning(const std::vector<TunedLayers>& tuned) {
    Parts keys;
    for (const TunedLayers& own : tuned) {
      if (!own.key.empty() && own.unit.span != Unit::kHead &&
          own.unit.block < architecture_.blocks) {
        keys.push_back(own.key);
      }
    }
    return keys.empty() ? 0 : tunings_.try_emplace(keys, tunings_.size() + 1).first->second;
  }

  void NoteOddTensors(std::vector<std::string>& notes) const {
    const auto has = [&](const std::string& prefix) {
      const auto next = model_.tensors().lower_bound(prefix);
      return next != model_.tensors().end() && next->first.starts_with(prefix);
    };
    if (has(std::format("{}layers.{}.", architecture_.prefix, architecture_.blocks))) {
      notes.push_back(std::format(
          "the checkpoint has blocks beyond the {} of config.json; they are not quantized",
          architecture_.blocks));
    }
    if (has("mtp.") && !architecture_.has_mtp()) {
      notes.emplace_back("the MTP head is of a kind that cannot be tuned; it is not quantized");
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
  std::set<std::string> notes_;
  // By the keys of their jobs.
  std::map<Parts, uint32_t> tunings_;
};

}  // namespace

proto::Plan MakePlan(const proto::Recipe& recipe, const std::optional<fs::path>& home,
                     const JobResults& results) {
  return Planner(recipe, home).Build(results);
}

bool IsCurrent(const proto::Plan& plan) {
  const WorkerInfo own{.abilities = WorkerAbilities() + StageAbilities(kCoordinatorStages)};
  return std::ranges::all_of(plan.jobs(), [&](const proto::Job& job) {
    return std::ranges::equal(job.abilities(), AbilitiesFor(job)) && own.IsAble(job);
  });
}

}  // namespace quarry
