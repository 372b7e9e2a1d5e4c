#pragma once

#include "stages/formats/onnx/builder.h"

namespace quarry::onnx_export {

// A block's number in its graph. The MTP block is the first of its own.
inline int64_t LayerNumber(const Architecture& a, int64_t block) {
  return block < a.blocks ? block : 0;
}

// From a block's normalized input to what its first half adds to the residual stream. They add
// their states to the graph's inputs and outputs.
Value Attention(const Builder& b, const std::string& scope, int64_t block, const Value& x);
Value DeltaNet(const Builder& b, const std::string& scope, int64_t block, const Value& x);

}  // namespace quarry::onnx_export
