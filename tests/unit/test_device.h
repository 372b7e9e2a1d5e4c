#pragma once

#include "quant/backend.h"

namespace quarry {

// The one that device_test.cc holds against the CPU.
const Backend& Device();

}  // namespace quarry
