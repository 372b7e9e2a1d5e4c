#pragma once

#include "stages/formats/format.h"

namespace quarry {

// The checkpoint that auto-round writes: GPTQ's tensors under its own quantization_config.
const Format& AutoRoundFormat();

}  // namespace quarry
