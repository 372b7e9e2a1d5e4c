#pragma once

#include <vector>

#include "model/block.h"
#include "model/mixture.h"

namespace quarry {

// Some units in a row, all in memory.
class Decoder {
 public:
  Decoder(const Architecture& architecture, const std::vector<Unit>& units,
          const TensorLoader& load, const Ops& ops, at::ScalarType product_type);

  // From now on, Forward takes new samples of this length a token at a time.
  void BeginSamples(int64_t tokens);

  // `x` is [samples, tokens, width].
  at::Tensor Forward(at::Tensor x);

 private:
  std::vector<Block> blocks_;
  // By index of the block that they follow.
  std::map<size_t, Mixture> mixtures_;
  std::vector<MixerCache> caches_;
};

}  // namespace quarry
