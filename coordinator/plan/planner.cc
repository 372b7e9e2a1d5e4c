#include "coordinator/plan/planner.h"

#include <algorithm>
#include <format>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/source_model.h"
#include "coordinator/run_graph.h"

namespace quarry {
namespace {

// Reading, hashing and storing a byte take about as long as this many operations.
constexpr double kCostPerByte = 300;

double CopyCost(uint64_t bytes) { return kCostPerByte * static_cast<double>(bytes); }

// One forward pass of some samples through some version of the model.
struct Pass {
  Purpose purpose;
  // For labels.
  std::string subject;
  // If set, the weights are read back from this assemble job's files, in this format.
  std::string assembled;
  std::string format;
};

class Planner {
 public:
  Planner(const proto::Recipe& recipe, const std::optional<fs::path>& home)
      : digests_(home),
        graph_(plan_, home.value_or("")),
        model_(recipe.model(), digests_, graph_),
        architecture_(model_.architecture()),
        recipe_(*plan_.mutable_recipe() = recipe),
        samples_(recipe_, model_, digests_, graph_) {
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
        outputs_, [](const ResolvedOutput& output) { return output.method->needs_data; });
    // Faults in the data or the weights should show before hours are spent, the cheapest first.
    if (calibrates && recipe_.calibration().data() != "self") Samples(Purpose::kCalibration);
    if (!recipe_.skip_eval() && recipe_.eval().data() != "self") {
      checks_.push_back(Samples(Purpose::kEval));
    }
    AddChecks();

    const std::vector<JobInputs> packed = AddTuning(calibrates);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      AddAssembly(outputs_[i], packed[i]);
      if (!recipe_.skip_eval()) AddEval(outputs_[i].planned);
      *plan_.add_outputs() = outputs_[i].planned;
    }

    std::vector<const proto::Job*> jobs;
    for (const proto::Job& job : plan_.jobs()) {
      jobs.push_back(&job);
      plan_.set_memory_bytes(std::max(plan_.memory_bytes(), job.memory_bytes()));
    }
    plan_.set_disk_bytes(EstimateDisk(jobs));
    return std::move(plan_);
  }

 private:
  std::string Samples(Purpose purpose) { return samples_.Add(purpose, checks_); }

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

  proto::Weights WeightsFor(const Pass& pass, const TensorShapes& tensors, JobInputs& inputs) {
    if (pass.assembled.empty()) return model_.Weights(tensors);
    inputs["model"] = pass.assembled;
    proto::Weights weights = model_.Weights({});
    weights.set_format(pass.format);
    return weights;
  }

  // One step of `pass`: the embedding, or a block.
  std::string AddForward(const Pass& pass, std::optional<int64_t> block, JobInputs inputs) {
    const proto::Data& data = samples_.Section(pass.purpose);
    const bool eval = pass.purpose == Purpose::kEval;
    proto::ForwardTask task;
    *task.mutable_weights() = WeightsFor(
        pass,
        block ? BlockTensors(architecture_, *block) : TensorShapes{{architecture_.embedding, {}}},
        inputs);
    if (block) task.set_block(*block);

    const uint64_t bytes = architecture_.width * data.samples() * data.tokens() * (eval ? 4 : 2);
    const double work = block ? ForwardCost(architecture_, data.tokens()) * data.samples() : 0;
    // What leaves the source's last block serves the eval of every later recipe.
    const bool kept = eval && pass.assembled.empty() && block == architecture_.blocks - 1;
    return graph_.Add(
        eval ? kEvalStage : kCacheInputsStage, task,
        {.label = std::format("{} {} of {}", eval ? "eval" : "cache",
                              block ? std::format("block {}", *block) : "embedding", pass.subject),
         .inputs = std::move(inputs),
         .after = checks_,
         .transient = !kept,
         .cost = work + CopyCost(bytes),
         .memory_bytes = 6 * BlockWeights(architecture_) + SliceBytes(architecture_, data.tokens()),
         .result_bytes = bytes});
  }

  // Goes block by block through all outputs at once, so that each cached input dies young.
  // Returns the packed blocks of each output.
  std::vector<JobInputs> AddTuning(bool calibrates) {
    const Pass source{Purpose::kCalibration, "the source"};
    std::string clean;
    if (calibrates) clean = AddForward(source, {}, {{"tokens", Samples(Purpose::kCalibration)}});
    std::vector<std::string> chained(outputs_.size());
    std::vector<JobInputs> packed(outputs_.size());

    for (int64_t block = 0; block < architecture_.blocks; ++block) {
      const std::string target = calibrates ? AddForward(source, block, {{"hidden", clean}}) : "";
      for (size_t i = 0; i < outputs_.size(); ++i) {
        const ResolvedOutput& output = outputs_[i];
        const std::string hidden = chained[i].empty() ? clean : chained[i];
        JobInputs next = {{"hidden", hidden}};
        if (const LayerGrids grids = BlockGrids(output, block); !grids.empty()) {
          next["quantized"] = AddTune(output, block, grids,
                                      {{"hidden", hidden}, {"clean", clean}, {"target", target}});
          packed[i][std::to_string(block)] = AddPack(output, block, grids, next["quantized"]);
        }
        const uint32_t chain = output.planned.quantize().chain();
        const bool goes_on = output.method->needs_data && block + 1 < architecture_.blocks &&
                             (chain == 0 || (block + 1) % chain != 0);
        chained[i] =
            goes_on ? AddForward({Purpose::kCalibration, output.planned.name()}, block, next) : "";
      }
      clean = target;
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
                      const JobInputs& activations) {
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
    task.set_batch_size(std::min(settings.batch_size(), data.samples()));
    if (task.iterations() > 0) task.set_seed(recipe_.seed());

    const TuningEstimate estimate = EstimateTuning(
        method, architecture_, data.samples(), data.tokens(), task.iterations(), task.batch_size());
    return graph_.Add(kTuneStage, task,
                      {.label = std::format("tune block {} of {}", block, output.planned.name()),
                       .inputs = method.needs_data ? activations : JobInputs(),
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

  // Returns the job that runs the last block.
  std::string AddPass(const Pass& pass, const std::string& tokens) {
    std::string hidden = AddForward(pass, {}, {{"tokens", tokens}});
    for (int64_t block = 0; block < architecture_.blocks; ++block) {
      hidden = AddForward(pass, block, {{"hidden", hidden}});
    }
    return hidden;
  }

  void AddEval(proto::PlannedOutput& output) {
    const Pass source{Purpose::kEval, "the source"};
    const Pass packed{Purpose::kEval, output.name(), output.assemble_key(), output.format()};
    const std::string tokens = Samples(Purpose::kEval);
    JobInputs inputs = {{"tokens", tokens},
                        {"source_hidden", AddPass(source, tokens)},
                        {"hidden", AddPass(packed, tokens)}};
    const TensorShapes head = {{architecture_.final_norm, {}}, {architecture_.head, {}}};
    proto::ScoreTask task;
    *task.mutable_source() = WeightsFor(source, head, inputs);
    *task.mutable_output() = WeightsFor(packed, head, inputs);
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
  std::vector<ResolvedOutput> outputs_;
  // The jobs that any computation waits for.
  std::vector<std::string> checks_;
};

}  // namespace

proto::Plan MakePlan(const proto::Recipe& recipe, const std::optional<fs::path>& home) {
  return Planner(recipe, home).Build();
}

}  // namespace quarry
