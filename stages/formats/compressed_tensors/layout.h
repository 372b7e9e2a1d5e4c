#pragma once

#include "stages/formats/checkpoint/layout.h"

namespace quarry {

// pack-quantized, float-quantized, mxfp4-pack-quantized or nvfp4-pack-quantized, by the grid.
const Layout& CompressedLayout();

}  // namespace quarry
