#pragma once

#include "stages/formats/format.h"

namespace quarry {

// auto-round's name for this layout.
inline constexpr const char* kAutoRoundAwqLayout = "auto_round:auto_awq";

// AutoAWQ's checkpoint, in its GEMM layout.
const Format& AwqFormat();

}  // namespace quarry
