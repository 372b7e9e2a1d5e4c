#pragma once

#include "cuda_runtime.h"
#include "model/minifloat.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
enum { __NV_SATFINITE, __NV_E4M3 };

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, int /*saturation*/, int /*kind*/) {
  using quarry::kE4M3;
  return kE4M3.Encode(kE4M3.Round(pair.x)) | kE4M3.Encode(kE4M3.Round(pair.y)) << 8;
}
// NOLINTEND(bugprone-reserved-identifier)
