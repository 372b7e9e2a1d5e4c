#pragma once

#include "model/ops.h"

namespace quarry {

// Ops::Attend in tiles of queries that stay in cache. Its memory is linear in the sample length.
at::Tensor TiledAttention(const at::Tensor& qkv, const Heads& heads);

}  // namespace quarry
