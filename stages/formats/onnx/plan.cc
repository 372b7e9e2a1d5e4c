#include "stages/formats/onnx/plan.h"

#include <algorithm>
#include <format>

#include "stages/formats/onnx/decoder.h"
#include "stages/formats/onnx/target.h"
#include "stages/messages.h"

namespace quarry::onnx_export {
namespace {

// A job converts its weights a band of rows at a time.
constexpr uint64_t kExportBytes = 100'000'000;

// Plans one output's jobs from the same descriptions that they will write.
class FolderPlanner {
 public:
  FolderPlanner(const OutputSpec& output, const std::vector<TunedLayers>& tuned, OutputJobs& jobs)
      : output_(output), tuned_(tuned), jobs_(jobs), a_(jobs.checkpoint().config.architecture) {
    *blank_.mutable_settings() = ResolveSettings(output.keys, jobs.checkpoint());
    *blank_.mutable_weights() = jobs.Weights({});
  }

  PlannedFolder Plan(const PlannedFolder& config) {
    JobSpec join{.label = "join " + output_.keys.name(), .inputs = {{"config", config.key}}};
    bytes_ = config.bytes;
    Parts blocks;
    for (const Unit& unit : MainUnits(a_)) {
      Job job = Begin("export " + UnitName(a_, unit), {unit});
      blocks.push_back(Add(kExportOnnxStage, job, DescribeUnit(job.task)));
    }
    AddParts(join.inputs, "blocks", blocks);

    const Unit head{.span = Unit::kHead};
    Job job = Begin("export the embedding and head", {head});
    const Graph ends = DescribeUnit(job.task);
    join.inputs["ends"] = Add(kExportOnnxStage, job, ends);

    if (output_.scope.has_mtp) {
      Job mtp = Begin("build the MTP head", MtpUnits(a_));
      mtp.task.mutable_layers()->insert(job.task.layers().begin(), job.task.layers().end());
      mtp.spec.inputs["ends"] = join.inputs["ends"];
      join.inputs["mtp"] = Add(kBuildMtpStage, mtp, DescribeMtp(mtp.task, ends.message()));
    }
    join.cost = CopyCost(join.result_bytes = bytes_);
    return {jobs_.Add(kJoinOnnxStage, proto::JoinOnnxTask(), join), bytes_};
  }

 private:
  struct Job {
    proto::ExportOnnxTask task;
    JobSpec spec;
  };

  // With the tuned layers of these units.
  Job Begin(const std::string& label, const std::vector<Unit>& units) const {
    Job job{blank_, {.label = std::format("{} of {}", label, output_.keys.name())}};
    *job.task.mutable_unit() = ToMessage(units.front());
    Parts keys;
    for (const TunedLayers& own : tuned_) {
      if (std::ranges::count(units, own.unit) == 0) continue;
      job.task.mutable_layers()->insert(own.grids.begin(), own.grids.end());
      if (!own.key.empty()) {
        keys.push_back(own.key);
        continue;
      }
      *job.task.mutable_tuning() = own.task;
      job.spec.cost = own.spec.cost;
      job.spec.memory_bytes = own.spec.memory_bytes;
      job.spec.source_bytes = own.spec.source_bytes;
    }
    AddParts(job.spec.inputs, "quantized", keys);
    return job;
  }

  std::string Add(const StageDescription& stage, Job& job, const Graph& graph) {
    TensorShapes floats;
    for (const auto& [tensor, content] : graph.stored()) {
      for (int64_t expert = 0; !content.is_quantized() && expert < content.repeats(); ++expert) {
        for (const Layer& source : content.sources) floats[content.Name(source, expert)];
      }
    }
    *job.task.mutable_weights() = jobs_.Weights(floats);
    job.spec.source_bytes += jobs_.Bytes(floats);
    job.spec.memory_bytes += kExportBytes;
    bytes_ += job.spec.result_bytes = PageAligned(graph.bytes()) + graph.message().ByteSizeLong();
    job.spec.cost += CopyCost(job.spec.result_bytes);
    return jobs_.Add(stage, job.task, job.spec);
  }

  const OutputSpec& output_;
  const std::vector<TunedLayers>& tuned_;
  OutputJobs& jobs_;
  const Architecture& a_;
  proto::ExportOnnxTask blank_;
  uint64_t bytes_ = 0;
};

}  // namespace

PlannedFolder PlanConfig(const OutputSpec& output, OutputJobs& jobs) {
  const ModelConfig& config = jobs.checkpoint().config;
  proto::ConfigureOnnxTask task;
  *task.mutable_settings() = ResolveSettings(output.keys, jobs.checkpoint());
  task.set_architecture(ToJson(config.architecture));
  task.set_family(config.family);
  // The runtime's own config.
  uint64_t bytes = 4000;
  for (const proto::SourceFile& file : jobs.SideFiles()) bytes += (*task.add_files() = file).size();
  return {jobs.Add(kConfigureOnnxStage, task,
                   {.label = "configure " + output.keys.name(),
                    .cost = 10 * CopyCost(bytes),
                    .result_bytes = bytes}),
          bytes};
}

PlannedFolder PlanFolder(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                         OutputJobs& jobs) {
  return FolderPlanner(output, tuned, jobs).Plan(PlanConfig(output, jobs));
}

}  // namespace quarry::onnx_export
