#pragma once

#include "model/architecture.h"
#include "model/safetensors.h"

namespace quarry {

// A checkpoint's tensors as the rest of Quarry knows them, however they are stored: fused experts
// are one layer each, and FP8 weights with their scales are BF16. Nothing is copied. Tensors that
// cannot be seen so are InputErrors.
TensorIndex ViewSource(TensorIndex stored, const Architecture& architecture);

}  // namespace quarry
