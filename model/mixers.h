#pragma once

#include <memory>

#include "model/ops.h"
#include "model/weights.h"

namespace quarry {

// What one block's mixer remembers of samples that grow a token at a time.
struct MixerCache {
  // Tokens that a sample will have, and has so far.
  int64_t capacity = 0;
  int64_t length = 0;
  // Attention's keys and values, or the delta rule's states.
  at::Tensor memory;
  // What the delta net's convolution still sees.
  at::Tensor recent;
};

// What lies between a block's first two layer sets: attention, or a gated delta net.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // `projected` is what the first set made of `input`. With a cache, `tokens` is 1.
  virtual at::Tensor Mix(const at::Tensor& input, const at::Tensor& projected, int64_t tokens,
                         MixerCache* cache) = 0;
};

std::unique_ptr<Mixer> MakeMixer(const Architecture& architecture, int64_t block,
                                 const TensorLoader& load, const Ops& ops);

}  // namespace quarry
