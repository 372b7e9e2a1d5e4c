#pragma once

#include "stages/formats/format.h"

namespace quarry {

// AutoAWQ's checkpoint, in its GEMM layout.
const Format& AwqFormat();

}  // namespace quarry
