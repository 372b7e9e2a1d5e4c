#pragma once

#include "stages/formats/format.h"

namespace quarry {

// A chat config and a tensor cache for MLC-LLM.
const Format& MlcFormat();

}  // namespace quarry
