#include "model/weights.h"

#include <ATen/ops/empty.h>

namespace quarry {
namespace {

at::Tensor Fill(at::Tensor joined, const LayerSet& set, const TensorLoader& load,
                const char* suffix) {
  int64_t row = 0;
  for (const Layer& layer : set.layers) {
    joined.narrow(0, row, layer.outputs).copy_(load(layer.name + suffix).to(joined.device()));
    row += layer.outputs;
  }
  return joined;
}

}  // namespace

TensorLoader LoadOnto(at::Device device, TensorLoader load) {
  return
      [device, load = std::move(load)](const std::string& name) { return load(name).to(device); };
}

at::Tensor LoadMatrix(const LayerSet& set, const TensorLoader& load,
                      const at::TensorOptions& options) {
  return Fill(at::empty({set.outputs(), set.inputs}, options), set, load, ".weight");
}

at::Tensor LoadBias(const LayerSet& set, const TensorLoader& load) {
  return Fill(at::empty({set.outputs()}), set, load, ".bias");
}

at::Tensor LoadNorm(const Architecture& architecture, const TensorLoader& load,
                    const std::string& name) {
  return load(name).to(at::kFloat).add(architecture.norm_offset);
}

}  // namespace quarry
