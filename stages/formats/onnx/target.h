#pragma once

#include <string_view>
#include <vector>

#include "model/checkpoint.h"
#include "proto/recipe.pb.h"
#include "proto/tasks.pb.h"
#include "stages/formats/onnx/files.h"

namespace quarry::onnx_export {

// An execution provider of ONNX Runtime, and what its kernels take.
struct Provider {
  std::string name;
  std::vector<std::string> precisions;
  // Of int4 and int8 graphs. The first is the default.
  std::vector<std::string> activations;
  // Its entry in genai_config.json, as JSON.
  std::string_view options;
  uint32_t accuracy_level = 0;

  // Attention can normalize queries and keys, and can turn them.
  bool norms_in_attention = false;
  bool rope_in_attention = true;
  bool has_if = true;
  bool has_gated_add = true;
  // Fused norms, gates and M-RoPE.
  bool has_fused_ops = true;

  bool is_cpu() const { return name == "cpu"; }
};

// In any letter case. An unknown name is an InputError.
const Provider& FindProvider(std::string_view name);

// An InputError unless the provider takes it.
void RequirePrecision(const Provider& provider, const std::string& precision);

// An output's `precision` in its usual spelling, or empty if it has none.
std::string PrecisionOf(const proto::Output& keys);

// Fills in the defaults. Keys that are wrong, or contradict each other, are InputErrors.
proto::OnnxSettings ResolveSettings(const proto::Output& keys, const Checkpoint& checkpoint);
bool HasMtp(const proto::Output& keys, const Architecture& architecture);

// What follows from the settings, for the graph and the config alike.
Type ActivationType(const proto::OnnxSettings& settings);
// One serves short samples and the other long ones.
inline bool HasTwoRopes(const Architecture& a, const proto::OnnxSettings& settings) {
  return !a.rope.long_frequencies.empty() && a.rope.short_tokens < settings.context();
}
// Sandwich norms let the residual stream outgrow 16 bits, and keep it apart from all else.
inline bool HasWideResidual(const Architecture& architecture) {
  return architecture.sandwich_norms;
}

}  // namespace quarry::onnx_export
