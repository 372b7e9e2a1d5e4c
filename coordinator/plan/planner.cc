#include "coordinator/plan/planner.h"

#include <algorithm>
#include <format>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/passes.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/source_model.h"
#include "coordinator/run_graph.h"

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
    outputs_ = ResolveOutputs(recipe_, architecture_, notes);
    const std::string beyond = BlockPrefix(architecture_, architecture_.blocks);
    if (const auto next = model_.tensors().lower_bound(beyond);
        next != model_.tensors().end() && next->first.starts_with(beyond)) {
      notes.push_back(std::format(
          "the checkpoint has blocks beyond the {} of config.json; they are copied unchanged",
          architecture_.blocks));
    }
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

    const std::vector<JobInputs> packed = AddTuning();
    for (size_t i = 0; i < outputs_.size(); ++i) {
      AddAssembly(outputs_[i], packed[i]);
      if (!recipe_.skip_eval()) AddEval(outputs_[i].planned);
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

  void AddChecks() {
    std::map<std::string, proto::CheckTask> tasks;
    for (const auto& [name, shape] : ModelTensors(architecture_)) {
      const proto::SourceTensor tensor = model_.Tensor(name);
      (*tasks[tensor.file().name()].mutable_tensors())[name] = tensor;
    }
    const std::vector<std::string> earlier = checks_;
    for (const auto& [file, task] : tasks) {
      checks_.push_back(graph_.Add(kCheckStage, task,
                                   {.label = "check " + file,
                                    .after = earlier,
                                    .cost = CopyCost(model_.File(file).size())}));
    }
  }

  // What enters `block` in the source model. The pass goes only as far as it is asked to.
  Parts Clean(int64_t block) {
    const Pass source{Purpose::kCalibration, "the source"};
    if (clean_.empty()) clean_.push_back(passes_.Embed(source, Samples(Purpose::kCalibration)));
    while (std::ssize(clean_) <= block) {
      clean_.push_back(passes_.Forward(source, std::ssize(clean_) - 1, clean_.back()));
    }
    return clean_[block];
  }

  // Goes block by block through all outputs at once, so that each cached input dies young.
  // Returns the packed blocks of each output.
  std::vector<JobInputs> AddTuning() {
    std::vector<Parts> hidden(outputs_.size());
    std::vector<JobInputs> packed(outputs_.size());
    for (int64_t block = 0; block < architecture_.blocks; ++block) {
      for (size_t i = 0; i < outputs_.size(); ++i) {
        const ResolvedOutput& output = outputs_[i];
        const proto::Quantize& settings = output.planned.quantize();
        const int64_t chain = settings.chain() == 0 ? architecture_.blocks : settings.chain();
        if (chain < architecture_.blocks) plan_.set_chain(std::max<int64_t>(plan_.chain(), chain));
        if (output.method->reads_hidden && block % chain == 0) hidden[i] = Clean(block);

        std::string tuned;
        if (const LayerGrids grids = BlockGrids(output, block); !grids.empty()) {
          tuned = AddTune(output, block, grids, hidden[i]);
          packed[i][std::to_string(block)] = AddPack(output, block, grids, tuned);
        }
        if (hidden[i].empty() || (block + 1) % chain == 0 || block + 1 == architecture_.blocks) {
          continue;
        }
        hidden[i] = passes_.Forward({Purpose::kCalibration, output.planned.name()}, block,
                                    hidden[i], tuned);
        if (!tuned.empty() && settings.iterations() == 0) graph_.SetByProducts(tuned, hidden[i]);
      }
    }
    return packed;
  }

  LayerGrids BlockGrids(const ResolvedOutput& output, int64_t block) const {
    LayerGrids grids;
    for (const LayerSet& set : LayerSets(architecture_, block)) {
      for (const Layer& layer : set.layers) {
        if (output.grids.contains(layer.name)) grids[layer.name] = output.grids.at(layer.name);
      }
    }
    return grids;
  }

  uint64_t PackedBytes(const Format& format, const LayerGrids& grids) const {
    uint64_t bytes = 0;
    for (const auto& [name, grid] : grids) {
      const std::vector<int64_t>& shape = model_.tensors().at(name + ".weight").type.shape;
      bytes += format.PackedBytes(shape[0], shape[1], grid);
    }
    return bytes;
  }

  std::string AddTune(const ResolvedOutput& output, int64_t block, const LayerGrids& grids,
                      const Parts& hidden) {
    const MethodDescription& method = *output.method;
    const proto::Quantize& settings = output.planned.quantize();
    const proto::Data& data = recipe_.calibration();
    proto::TuneTask task;
    *task.mutable_weights() = model_.Weights(BlockTensors(architecture_, block));
    task.set_block(block);
    task.set_method(method.name);
    task.set_method_version(method.version);
    *task.mutable_layers() = grids;
    task.set_iterations(settings.iterations());
    if (task.iterations() > 0) {
      task.set_batch_size(std::min(settings.batch_size(), data.samples()));
      task.set_seed(recipe_.seed());
    }
    JobInputs inputs;
    AddParts(inputs, "hidden", hidden);
    if (method.reads_clean) AddParts(inputs, "clean", Clean(block));
    if (method.reads_target) AddParts(inputs, "target", Clean(block + 1));

    const TuningEstimate estimate = EstimateTuning(
        method, architecture_, data.samples(), data.tokens(), task.iterations(), task.batch_size());
    return graph_.Add(kTuneStage, task,
                      {.label = std::format("tune block {} of {}", block, output.planned.name()),
                       .inputs = inputs,
                       .after = checks_,
                       .cost = estimate.cost,
                       .memory_bytes = estimate.memory_bytes,
                       .result_bytes = static_cast<uint64_t>(BlockWeights(architecture_)) * 35 / 32,
                       .scratch_bytes = estimate.scratch_bytes});
  }

  std::string AddPack(const ResolvedOutput& output, int64_t block, const LayerGrids& grids,
                      const std::string& quantized) {
    proto::PackTask task;
    task.set_format(output.format->name());
    task.set_format_version(output.format->version());
    task.set_layout(output.format->ChooseLayout(output.grids));
    *task.mutable_layers() = grids;
    const uint64_t weights = BlockWeights(architecture_);
    return graph_.Add(kPackStage, task,
                      {.label = std::format("pack block {} of {}", block, output.planned.name()),
                       .inputs = {{"quantized", quantized}},
                       .cost = CopyCost(weights),
                       .memory_bytes = 2 * weights,
                       .result_bytes = PackedBytes(*output.format, grids)});
  }

  void AddAssembly(ResolvedOutput& output, const JobInputs& packed) {
    proto::AssembleTask task;
    task.set_format(output.format->name());
    task.set_format_version(output.format->version());
    task.set_layout(output.format->ChooseLayout(output.grids));
    task.set_architecture(ToJson(architecture_));
    *task.mutable_layers() = output.grids;
    uint64_t bytes = PackedBytes(*output.format, output.grids);
    for (const auto& [name, tensor] : model_.tensors()) {
      if (name.ends_with(".weight") && output.grids.contains(name.substr(0, name.rfind('.')))) {
        continue;
      }
      (*task.mutable_kept())[name] = model_.Tensor(name);
      bytes += tensor.type.bytes();
    }
    for (const std::string& name : model_.folder().names) {
      if (IsSideFile(name)) bytes += (*task.add_files() = model_.File(name)).size();
    }
    output.planned.set_bytes(bytes);
    output.planned.set_assemble_key(graph_.Add(kAssembleStage, task,
                                               {.label = "assemble " + output.planned.name(),
                                                .inputs = packed,
                                                .cost = CopyCost(bytes),
                                                .result_bytes = bytes}));
  }

  // Returns what leaves the last block.
  Parts AddPass(const Pass& pass, const Parts& tokens) {
    Parts hidden = passes_.Embed(pass, tokens);
    for (int64_t block = 0; block < architecture_.blocks; ++block) {
      hidden = passes_.Forward(pass, block, hidden);
    }
    return hidden;
  }

  void AddEval(proto::PlannedOutput& output) {
    const Pass source{Purpose::kEval, "the source"};
    const Pass packed{Purpose::kEval, output.name(), output.assemble_key(), output.format()};
    const Parts tokens = Samples(Purpose::kEval);
    JobInputs inputs;
    AddParts(inputs, "tokens", tokens);
    AddParts(inputs, "source_hidden", AddPass(source, tokens));
    AddParts(inputs, "hidden", AddPass(packed, tokens));
    const TensorShapes head = {{architecture_.final_norm, {}}, {architecture_.head, {}}};
    proto::ScoreTask task;
    *task.mutable_source() = passes_.Weights(source, head, inputs);
    *task.mutable_output() = passes_.Weights(packed, head, inputs);
    const double cost = 4.0 * recipe_.eval().samples() * recipe_.eval().tokens() *
                        static_cast<double>(architecture_.vocabulary * architecture_.width);
    output.set_score_key(graph_.Add(
        kScoreStage, task, {.label = "score " + output.name(), .inputs = inputs, .cost = cost}));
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
  // By block.
  std::vector<Parts> clean_;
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
