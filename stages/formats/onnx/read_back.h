#pragma once

#include "stages/formats/format.h"

namespace quarry::onnx_export {

// The main graph's weights, by the source's names and in its layout.
std::unique_ptr<PackedModel> ReadBack(const Files& files, const Architecture& architecture);

}  // namespace quarry::onnx_export
