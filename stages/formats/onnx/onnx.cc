#include "stages/formats/onnx/onnx.h"

#include <algorithm>
#include <bit>
#include <format>

#include "base/error.h"
#include "stages/formats/checkpoint/modules.h"
#include "stages/formats/onnx/decoder.h"
#include "stages/formats/onnx/read_back.h"
#include "stages/formats/onnx/target.h"
#include "stages/formats/range.h"
#include "stages/messages.h"

namespace quarry {
namespace onnx_export {
namespace {

// A job converts its weights a band of rows at a time.
constexpr uint64_t kExportBytes = 100'000'000;

void CheckLayer(const Provider& provider, const std::string& layer, const Grid& grid) {
  if (grid.is_float() || grid.bits < 4) {
    throw InputError("format onnx cannot hold {} in its scheme; use W4A16 or W8A16", layer);
  }
  RequirePrecision(provider, std::format("int{}", grid.bits));
  const bool narrow = IsRouted(layer) && !provider.is_cpu();
  const int64_t least = narrow ? 32 : 16;
  const int64_t most = narrow ? 128 : 256;
  if (!std::has_single_bit<uint64_t>(grid.group_size) || grid.group_size < least ||
      grid.group_size > most) {
    throw InputError("format onnx cannot hold {} in groups of {}; use a power of two from {} to {}",
                     layer, grid.group_size, least, most);
  }
  if (narrow && !grid.symmetric) {
    throw InputError("provider {} takes no asymmetric experts, such as {}; use 'symmetric: true'",
                     provider.name, layer);
  }
}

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

// What to do if the activations do not fit fp16.
std::string RangeAdvice(const OutputSpec& output, const Provider& provider) {
  const std::string wider = output.scope.quantizes ? provider.activations.back() : "bf16";
  if (wider == "fp16" || provider.name == "dml") return "another provider";
  return std::format("'{}: {}'", output.scope.quantizes ? "activations" : "precision", wider);
}

class Onnx final : public Format {
 public:
  std::string_view name() const override { return "onnx"; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return std::format(R"(With `onnxruntime-genai` installed:

```python
import onnxruntime_genai

model = onnxruntime_genai.Model("{}")
```
)",
                       folder);
  }

  std::vector<std::string> keys() const override {
    return {"provider",          "precision",     "activations",
            "accuracy_level",    "embeddings",    "head",
            "shared_embeddings", "hidden_states", "mtp"};
  }

  OutputScope Scope(const proto::Output& keys, const Checkpoint& checkpoint,
                    std::set<std::string>& /*notes*/) const override {
    const proto::OnnxSettings settings = ResolveSettings(keys, checkpoint);
    const Architecture& a = checkpoint.config.architecture;
    const std::string precision = PrecisionOf(keys);
    const bool whole = settings.embeddings() && settings.head();
    return {.quantizes = precision.empty() || precision.starts_with("int"),
            .scheme = precision == "int4"   ? "W4A16"
                      : precision == "int8" ? "W8A16"
                                            : "",
            .least_group = 16,
            .quantizes_head = true,
            .rounds_units = true,
            .has_embedding = settings.embeddings(),
            .has_head = settings.head(),
            .has_mtp = HasMtp(keys, a),
            .runs = settings.provider() == "cpu" && whole};
  }

  void Check(const OutputSpec& output, const Architecture& /*architecture*/,
             std::set<std::string>& /*notes*/) const override {
    const Provider& provider =
        FindProvider(output.keys.has_provider() ? output.keys.provider() : "cpu");
    for (const auto& [layer, grid] : std::map(output.grids.begin(), output.grids.end())) {
      CheckLayer(provider, layer, FromMessage(grid));
    }
  }

  // Users of the Python builder know layers by their nodes' names.
  std::string Glob(const Architecture& a, const std::string& pattern) const override {
    if (!pattern.starts_with('/')) return pattern;
    if (pattern.starts_with("/model/embed_tokens")) {
      throw InputError(
          "{} cannot be skipped; 'shared_embeddings: false' keeps the embedding in float", pattern);
    }
    std::string glob = pattern + "/";
    for (const auto& [from, to] : std::initializer_list<std::pair<std::string, std::string>>{
             {"/MatMul/", "/"},
             {"/model/mtp/", "/mtp/"},
             {"/model/", "/" + a.prefix},
             {"/a_proj/", "/in_proj_*a/"},
             {"/b_proj/", "/in_proj_b*/"},
             {"/ba_proj/", "/in_proj_b*/"},
             {"/linear_attn/qkv_proj/", "/linear_attn/in_proj_qkv*/"},
             {"/linear_attn/z_proj/", "/linear_attn/in_proj_*z/"},
             {"/linear_attn/qkvz_proj/", "/linear_attn/in_proj_*z/"},
             {"/attn/qkv_proj/", "/attn/q*_proj/"},
             {"/attn/", "/self_attn/"},
             {"/gate_proj/", "/gate*_proj/"},
             {"/up_proj/", "/*up_proj/"},
             {"/gate_up_proj/", "/*up_proj/"},
             {"/moe/router/", "/mlp/gate/"},
             {"/moe/shared_expert_gate/", "/shared_expert_gate/"},
             {"/shared_expert_gate/", "/mlp/shared_expert_gate/"},
             {"/moe/", "/mlp/"}}) {
      if (const size_t at = glob.find(from); at != std::string::npos)
        glob.replace(at, from.size(), to);
    }
    std::ranges::replace(glob, '/', '.');
    return glob.substr(1, glob.size() - 2);
  }

  std::vector<std::string> PlanChecks(const OutputSpec& output, OutputJobs& jobs) const override {
    std::vector<std::string> checks = {PlanConfig(output, jobs).key};
    const proto::OnnxSettings settings = ResolveSettings(output.keys, jobs.checkpoint());
    if (ActivationType(settings) == kFp16) {
      checks.push_back(
          PlanRangeCheck(output, HasWideResidual(jobs.checkpoint().config.architecture),
                         RangeAdvice(output, FindProvider(settings.provider())), jobs));
    }
    return checks;
  }

  PlannedFolder Plan(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                     OutputJobs& jobs) const override {
    return FolderPlanner(output, tuned, jobs).Plan(PlanConfig(output, jobs));
  }

  std::optional<FoundFolder> Recognize(const ModelFolder& folder,
                                       std::set<std::string>& /*notes*/) const override {
    if (std::ranges::none_of(folder.names, [](const std::string& name) {
          return name.ends_with(".onnx") && !name.contains('/');
        })) {
      return std::nullopt;
    }
    for (const char* name : {kConfigFile, kModelFile, kModelDataFile}) {
      if (folder.Has(name)) continue;
      throw InputError(
          "it lacks {}; an ONNX model needs {}, and its graph and weights under the names {} and "
          "{}",
          name, kConfigFile, kModelFile, kModelDataFile);
    }
    const auto config = nlohmann::json::parse(folder.read_file(kConfigFile));
    const nlohmann::json::json_pointer providers("/model/decoder/session_options/provider_options");
    return FoundFolder{{kConfigFile, kModelFile, kModelDataFile},
                       config.value(providers, nlohmann::json()).empty()};
  }

  std::unique_ptr<PackedModel> Open(const Files& files,
                                    const Architecture& architecture) const override {
    return ReadBack(files, architecture);
  }
};

}  // namespace
}  // namespace onnx_export

const Format& OnnxFormat() {
  static const onnx_export::Onnx kFormat;
  return kFormat;
}

}  // namespace quarry
