#include "stages/formats/onnx/onnx.h"

#include <algorithm>
#include <bit>
#include <format>

#include "base/error.h"
#include "stages/formats/onnx/builder.h"
#include "stages/formats/onnx/files.h"
#include "stages/formats/onnx/plan.h"
#include "stages/formats/onnx/read_back.h"
#include "stages/formats/onnx/target.h"
#include "stages/formats/range.h"
#include "stages/messages.h"

namespace quarry {
namespace onnx_export {
namespace {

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
    return PlanFolder(output, tuned, jobs);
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
