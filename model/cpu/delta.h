#pragma once

#include "model/ops.h"

namespace quarry {

// Ops::DeltaRule in chunks of tokens that stay in cache, one key head of one sample to a task.
at::Tensor ChunkedDeltaRule(const at::Tensor& x, const Delta& delta);

}  // namespace quarry
