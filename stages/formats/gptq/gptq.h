#pragma once

#include "stages/formats/format.h"

namespace quarry {

// The checkpoint of GPTQModel and AutoGPTQ, in its first version.
const Format& GptqFormat();

}  // namespace quarry
