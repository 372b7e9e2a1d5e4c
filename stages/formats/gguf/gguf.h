#pragma once

#include "stages/formats/format.h"

namespace quarry {

// One file for llama.cpp.
const Format& GgufFormat();

}  // namespace quarry
