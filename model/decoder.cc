#include "model/decoder.h"

namespace quarry {

Decoder::Decoder(const Architecture& architecture, const std::vector<Unit>& units,
                 const TensorLoader& load, const Ops& ops, at::ScalarType product_type) {
  for (const Unit& unit : units) {
    if (unit.span == Unit::kExperts) {
      mixtures_.try_emplace(blocks_.size() - 1, architecture, unit.block, load, ops, product_type,
                            /*keep=*/true);
    } else {
      blocks_.emplace_back(architecture, unit, load, ops, product_type);
    }
  }
}

void Decoder::BeginSamples(int64_t tokens) {
  for (Block& block : blocks_) block.PrepareSampling();
  caches_.assign(blocks_.size(), {.capacity = tokens});
}

at::Tensor Decoder::Forward(at::Tensor x) {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    x = blocks_[i].Forward(x, caches_.empty() ? nullptr : &caches_[i]);
    if (mixtures_.contains(i)) x = mixtures_.at(i).Forward(x);
  }
  return x;
}

}  // namespace quarry
