#pragma once

#include "model/minifloat.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
struct __nv_bfloat162_raw {
  uint16_t x, y;
};

inline __nv_bfloat162_raw __floats2bfloat162_rn(float low, float high) {
  return {quarry::EncodeBfloat(low), quarry::EncodeBfloat(high)};
}
// NOLINTEND(bugprone-reserved-identifier)
