#pragma once

#include "stages/formats/format.h"

namespace quarry::onnx_export {

// The main graph's weights, by the source's names and in its layout.
// It has no tensors if another tool wrote the graph.
std::unique_ptr<PackedModel> ReadBack(const Files& files, const Architecture& architecture);

}  // namespace quarry::onnx_export
