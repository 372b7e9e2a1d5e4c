#include "stages/formats/gguf/mix.h"

#include "stages/messages.h"

namespace quarry::gguf {
namespace {

// A row must be whole blocks. Otherwise the next type with smaller ones serves.
ggml_type Fit(ggml_type type, int64_t width) {
  if (width % ggml_blck_size(type) == 0) return type;
  return Fit(type == GGML_TYPE_Q4_K   ? GGML_TYPE_Q5_0
             : type == GGML_TYPE_Q5_K ? GGML_TYPE_Q5_1
             : type == GGML_TYPE_Q6_K ? GGML_TYPE_Q8_0
                                      : GGML_TYPE_F16,
             width);
}

}  // namespace

Mix::Mix(const OutputSpec& output, const Checkpoint& checkpoint)
    : file_(FindFileType(output.keys.type())),
      grids_(output.grids),
      tensors_(checkpoint.tensors),
      a_(checkpoint.config.architecture),
      blocks_(a_.blocks + (output.scope.has_mtp ? 1 : 0)),
      mixes_(Encodes(output)) {
  for (const proto::PlannedLayer& layer : output.planned.layers()) {
    if (layer.overridden()) overridden_.insert(layer.name());
    if (layer.name() == a_.head_layer) skips_head_ = layer.skipped();
  }
}

ggml_type Mix::TypeOf(const table::Entry& entry, const Unit& unit) const {
  if (entry.kind != table::Entry::kMatrix) return GGML_TYPE_F32;
  if (!file_.quantizes()) return file_.usual;
  const auto& [tensor, layer] = entry.sources.front();
  if (layer.empty()) return Fit(file_.usual, entry.width());
  if (const auto grid = grids_.find(layer); grid != grids_.end()) {
    if (mixes_ && !overridden_.contains(layer)) return Fit(Mixed(entry, unit.block), entry.width());
    return TypeFor(FromMessage(grid->second)).value_or(file_.usual);
  }
  if (layer != a_.head_layer || skips_head_) return TypeNamed(tensors_.at(tensor).type.dtype);
  return Fit(file_.usual == GGML_TYPE_Q8_0 ? GGML_TYPE_Q8_0 : GGML_TYPE_Q6_K, entry.width());
}

ggml_type Mix::Mixed(const table::Entry& entry, int64_t block) const {
  const auto is = [&](const char* part) { return entry.name.contains(part); };
  const bool values = is(".attn_v.") || is(".attn_qkv.");
  if (a_.experts.count == 8 && (values || is(".attn_k."))) return GGML_TYPE_Q8_0;
  if (!file_.name.ends_with("_M")) return file_.usual;
  if (a_.experts.count == 8 && is(".attn_output.")) return GGML_TYPE_Q5_K;
  const int64_t eighth = blocks_ / 8;
  const bool favoured = block < eighth || block >= 7 * blocks_ / 8 || (block - eighth) % 3 == 2;
  if (favoured && (values || is(".ffn_down"))) return GGML_TYPE_Q6_K;
  // The values of a 70B model are few, as many heads share them.
  if (values && blocks_ == 80 && a_.kv_heads < a_.heads) return GGML_TYPE_Q5_K;
  return file_.usual;
}

}  // namespace quarry::gguf
