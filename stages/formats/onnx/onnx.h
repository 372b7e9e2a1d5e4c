#pragma once

#include "stages/formats/format.h"

namespace quarry {

// A folder for onnxruntime-genai.
const Format& OnnxFormat();

}  // namespace quarry
