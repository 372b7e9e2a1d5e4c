#include "model/source_view.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "model/layers.h"
#include "model/minifloat.h"

namespace quarry {
namespace {

// FP8 codes with a scale for each tile of each matrix.
struct TiledScales {
  StoredTensor codes;
  StoredTensor scales;
  int64_t rows;
  int64_t columns;
  int64_t tile_rows;
  int64_t tile_columns;

  int64_t down() const { return (rows + tile_rows - 1) / tile_rows; }
  int64_t across() const { return (columns + tile_columns - 1) / tile_columns; }

  // Gives BF16.
  void operator()(uint64_t offset, std::span<std::byte> bytes) const {
    const std::span weights(reinterpret_cast<uint16_t*>(bytes.data()), bytes.size() / 2);
    std::vector<uint8_t> raw(weights.size());
    ReadBytes(codes, std::as_writable_bytes(std::span(raw)), offset / 2);
    const std::vector<float> factors = ReadFloats(scales);
    for (int64_t i = 0; i < std::ssize(raw);) {
      const auto [row, column] = std::div(static_cast<int64_t>(offset / 2) + i, columns);
      const int64_t band = row / rows * down() + row % rows / tile_rows;
      const float scale = factors[band * across() + column / tile_columns];
      const int64_t run = std::min(tile_columns - column % tile_columns, columns - column);
      for (const int64_t end = std::min(i + run, std::ssize(raw)); i < end; ++i) {
        weights[i] = EncodeBfloat(kE4M3Values[raw[i]] * scale);
      }
    }
  }
};

void ApplyScales(const Architecture& a, TensorIndex& tensors) {
  std::vector<std::string> spent;
  for (auto& [name, tensor] : tensors) {
    const auto scales = tensors.find(name + "_scale_inv");
    const std::vector<int64_t> shape = tensor.type.shape;
    if (tensor.type.dtype != "F8_E4M3" || scales == tensors.end() || shape.size() < 2) continue;
    const int64_t rows = shape[shape.size() - 2];
    if (tensor.type.elements() == 0) continue;
    const TiledScales tiled{tensor,
                            scales->second,
                            rows,
                            shape.back(),
                            a.fp8_rows > 0 ? a.fp8_rows : rows,
                            a.fp8_columns > 0 ? a.fp8_columns : shape.back()};
    const int64_t needed =
        tensor.type.elements() / (rows * shape.back()) * tiled.down() * tiled.across();
    if (scales->second.type.elements() != needed) {
      throw InputError(
          "{} has {} scales, but config.json's 'weight_block_size' implies {}; use the weights' "
          "own config",
          scales->first, scales->second.type.elements(), needed);
    }
    tensor = {.type = {"BF16", shape},
              .path = tensor.path,
              .decoder = std::make_shared<TensorDecoder>(tiled, scales->second.path)};
    spent.insert(spent.end(), {scales->first, name + "_activation_scale",
                               name.substr(0, name.rfind('.')) + ".activation_scale"});
  }
  for (const std::string& name : spent) tensors.erase(name);
}

// A fused tensor has each expert's `set`-th layer set in turn.
void SplitExperts(const Architecture& a, int64_t block, int set, TensorIndex& tensors) {
  const std::string name = std::format("{}mlp.experts.{}", BlockPrefix(a, block),
                                       set == 0 ? "gate_up_proj" : "down_proj");
  const auto fused = tensors.extract(name);
  if (!fused) return;
  StoredTensor part = fused.mapped();
  for (int64_t expert = 0; expert < a.experts.count; ++expert) {
    const LayerSet layers = LayerSets(a, {block, Unit::kExpert, expert})[set];
    RequireShape(name, fused.mapped(), {a.experts.count, layers.outputs(), layers.inputs});
    for (const Layer& layer : layers.layers) {
      part.type.shape = {layer.outputs, layers.inputs};
      if (!tensors.emplace(layer.name + ".weight", part).second) {
        throw InputError("the checkpoint has {} both alone and in {}; remove one", layer.name,
                         name);
      }
      part.offset += part.type.bytes();
    }
  }
}

}  // namespace

TensorIndex ViewSource(TensorIndex stored, const Architecture& architecture) {
  ApplyScales(architecture, stored);
  for (int64_t block = 0; block < std::ssize(architecture.has_experts); ++block) {
    if (!architecture.has_experts[block]) continue;
    for (const int set : {0, 1}) SplitExperts(architecture, block, set, stored);
    // Mixtral's router takes the usual name along with fused experts.
    if (auto router = stored.extract(BlockPrefix(architecture, block) + "mlp.gate.weight")) {
      router.key() = GateLayers(architecture, {block, Unit::kExperts}).layers[0].name + ".weight";
      stored.insert(std::move(router));
    }
  }
  return stored;
}

}  // namespace quarry
