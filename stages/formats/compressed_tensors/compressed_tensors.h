#pragma once

#include "stages/formats/format.h"

namespace quarry {

// The checkpoint of llm-compressor and vLLM, with weights alone quantized.
const Format& CompressedTensorsFormat();

}  // namespace quarry
