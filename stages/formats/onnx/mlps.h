#pragma once

#include "stages/formats/onnx/builder.h"

namespace quarry::onnx_export {

// From the normalized input of a block's second half to what that adds to the residual stream.
Value Mlp(const Builder& b, const std::string& scope, const LayerSet& gate_up, const LayerSet& down,
          const Value& x);
Value Mixture(const Builder& b, const std::string& scope, int64_t block, const Value& x);

}  // namespace quarry::onnx_export
