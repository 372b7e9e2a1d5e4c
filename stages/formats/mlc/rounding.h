#pragma once

#include <cstdint>
#include <span>

#include "stages/formats/mlc/types.h"

namespace quarry::mlc {

// Rounds as MLC's converter does, which takes every step in the model's own type of float. A group
// whose scale is zero gets the code for zero.
void RoundRow(const Type& type, std::span<const float> row, uint8_t* codes, float* scales);

}  // namespace quarry::mlc
