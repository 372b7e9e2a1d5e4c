#include "stages/formats/onnx/target.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace quarry::onnx_export {
namespace {

const std::vector<Provider>& Providers() {
  static const std::vector<Provider> kProviders = {
      {.name = "cpu",
       .precisions = {"int4", "int8", "fp32"},
       .activations = {"fp32"},
       .accuracy_level = 4},
      {.name = "cuda",
       .precisions = {"int4", "int8", "fp16", "bf16", "fp32"},
       .activations = {"fp16", "bf16"},
       .options = R"({"cuda": {"enable_cuda_graph": "0"}})",
       .norms_in_attention = true},
      {.name = "dml",
       .precisions = {"int4", "fp16"},
       .activations = {"fp16"},
       .options = R"({"dml": {"enable_graph_capture": "1"}})",
       .rope_in_attention = false,
       .has_if = false,
       .has_gated_add = false},
      {.name = "webgpu",
       .precisions = {"int4", "int8"},
       .activations = {"fp16", "fp32"},
       .options = R"({"webgpu": {"enableGraphCapture": "0", "validationMode": "basic"}})",
       .accuracy_level = 4,
       .norms_in_attention = true},
      {.name = "trt-rtx",
       .precisions = {"fp16", "bf16"},
       .activations = {"fp16"},
       .options = R"({"NvTensorRtRtx": {"enable_cuda_graph": "1"}})",
       .has_if = false,
       .has_gated_add = false,
       .has_fused_ops = false}};
  return kProviders;
}

std::string ChooseActivations(const proto::Output& keys, const Provider& provider) {
  const std::string precision = PrecisionOf(keys);
  if (!precision.empty()) RequirePrecision(provider, precision);
  const bool is_float = !precision.empty() && !precision.starts_with("int");
  const std::vector<std::string> allowed = is_float ? std::vector{precision} : provider.activations;
  if (!keys.has_activations()) return allowed.front();
  std::string asked = Lower(keys.activations());
  if (std::ranges::count(allowed, asked) == 0) {
    throw InputError("output '{}' cannot have '{}' activations on {}{}; use {}", keys.name(),
                     keys.activations(), provider.name, is_float ? " in " + precision : "",
                     Join(allowed, " or "));
  }
  return asked;
}

}  // namespace

const Provider& FindProvider(std::string_view name) {
  std::vector<std::string> names(Providers().size());
  std::ranges::transform(Providers(), names.begin(), &Provider::name);
  // The runtime's own name for it.
  const std::string chosen =
      Lower(name) == "nvtensorrtrtx" ? "trt-rtx" : Choose("provider", name, names);
  return *std::ranges::find(Providers(), chosen, &Provider::name);
}

void RequirePrecision(const Provider& provider, const std::string& precision) {
  if (std::ranges::count(provider.precisions, precision) > 0) return;
  std::vector<std::string> others;
  for (const Provider& other : Providers()) {
    if (std::ranges::count(other.precisions, precision) > 0) others.push_back(other.name);
  }
  throw InputError("provider {} does not take {}; use precision {}, or provider {}", provider.name,
                   precision, Join(provider.precisions, " or "), Join(others, " or "));
}

std::string PrecisionOf(const proto::Output& keys) {
  if (!keys.has_precision()) return "";
  return Choose("precision", keys.precision(), FindProvider("cuda").precisions);
}

bool HasMtp(const proto::Output& keys, const Architecture& architecture) {
  const bool has_head = !keys.has_head() || keys.head();
  if (keys.mtp() && !(architecture.has_mtp() && has_head)) {
    throw InputError(
        "output '{}' has 'mtp: true', but {}; leave it out", keys.name(),
        has_head ? "the model has no MTP head that Quarry reads" : "no head to draft with");
  }
  return keys.has_mtp() ? keys.mtp() : architecture.has_mtp() && has_head;
}

proto::OnnxSettings ResolveSettings(const proto::Output& keys, const Checkpoint& checkpoint) {
  const ModelConfig& config = checkpoint.config;
  const Architecture& a = config.architecture;
  const Provider& provider = FindProvider(keys.has_provider() ? keys.provider() : "cpu");
  proto::OnnxSettings settings;
  settings.set_provider(provider.name);
  settings.set_activations(ChooseActivations(keys, provider));
  settings.set_accuracy_level(keys.has_accuracy_level() ? keys.accuracy_level()
                                                        : provider.accuracy_level);
  if (settings.accuracy_level() > 4) {
    throw InputError("accuracy_level is {}, but must be from 0 to 4", settings.accuracy_level());
  }

  settings.set_embeddings(!keys.has_embeddings() || keys.embeddings());
  settings.set_head(!keys.has_head() || keys.head());
  const bool can_share = a.tied && settings.embeddings() && settings.head();
  if (keys.shared_embeddings() && !can_share) {
    throw InputError(
        "output '{}' has 'shared_embeddings: true', which needs a model with a tied head, and both "
        "in "
        "the graph; leave it out",
        keys.name());
  }
  settings.set_shared_embeddings(keys.has_shared_embeddings() ? keys.shared_embeddings()
                                                              : can_share);

  const bool needs_states = HasMtp(keys, a) || !settings.head();
  if (needs_states && keys.has_hidden_states() && !keys.hidden_states()) {
    throw InputError("output '{}' needs its hidden states, {}; leave 'hidden_states' out",
                     keys.name(),
                     settings.head() ? "unless it has 'mtp: false'" : "as it has no head");
  }
  settings.set_hidden_states(needs_states || keys.hidden_states());

  const std::string& stored = checkpoint.tensors.at(a.embedding()).type.dtype;
  settings.set_embedding_type(stored == "BF16" ? kBf16 : stored == "F16" ? kFp16 : kFp32);
  settings.set_context(config.max_positions);
  settings.mutable_mrope_sections()->Add(config.mrope_sections.begin(),
                                         config.mrope_sections.end());
  // GroupQueryAttention's kernels take only some types and widths.
  settings.set_grouped_attention(a.head_width % 8 == 0 &&
                                 (provider.name != "cuda" || ActivationType(settings) != kFp32));
  const bool can_turn = settings.grouped_attention() && provider.rope_in_attention &&
                        a.head_width % 16 == 0 && a.rope.frequencies.size() % 8 == 0;
  settings.set_takes_positions(!can_turn || !config.mrope_sections.empty());
  return settings;
}

Type ActivationType(const proto::OnnxSettings& settings) {
  return settings.activations() == "fp32"   ? kFp32
         : settings.activations() == "fp16" ? kFp16
                                            : kBf16;
}

}  // namespace quarry::onnx_export
