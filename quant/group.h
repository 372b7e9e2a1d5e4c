#pragma once

#include <algorithm>
#include <cmath>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "quant/grid.h"

namespace quarry {

// The arithmetic that is done once for each group. The CPU's kernels and CUDA's both compile it.

// Subnormal in fp16.
inline constexpr float kScaleFloor = 1e-5F;

QUARRY_ANY_DEVICE inline float RoundToHalf(float value) {
#ifdef __CUDA_ARCH__
  return __half2float(__float2half_rn(value));
#else
  return static_cast<_Float16>(value);
#endif
}

// A group's fixed extremes (low <= 0 <= high), and the tuned share of each that its grid spans.
struct GroupRange {
  float low;
  float high;
  float low_share;
  float high_share;
};

// A weight is scale * level, with a level from `lowest` to `highest`.
struct GroupGrid {
  float scale;
  float lowest;
  float highest;
  bool floored;
};

QUARRY_ANY_DEVICE inline uint8_t ZeroPoint(const GroupGrid& fitted, const Grid& grid) {
  return grid.is_float() ? 0 : static_cast<uint8_t>(-fitted.lowest);
}

QUARRY_ANY_DEVICE inline uint8_t ToCode(float level, uint8_t zero, const Grid& grid) {
  return grid.is_float() ? grid.levels().Encode(level) : static_cast<int>(level) + zero;
}

// The nearest level, as if the grid had no ends. `offset` counts steps between the levels around x.
QUARRY_ANY_DEVICE inline float NearestLevel(const Grid& grid, float x, float offset = 0) {
  if (!grid.is_float()) return std::nearbyint(x + offset);
  const float moved = x + offset * grid.levels().Step(x);
  return std::nearbyint(moved / grid.levels().Step(moved)) * grid.levels().Step(moved);
}

QUARRY_ANY_DEVICE inline GroupGrid FitFloats(float extreme, const Grid& grid) {
  const float top = grid.levels().largest;
  float scale = RoundToHalf(extreme / top);
  float floor = RoundToHalf(kScaleFloor);
  if (grid.number == Number::kMxfp4) {
    floor = 0x1p-40F;
    scale = std::ldexp(1.0F, std::ilogb(std::max(extreme, floor)) - std::ilogb(top));
  } else if (grid.number == Number::kNvfp4) {
    constexpr Minifloat kScales = kE4M3;
    floor = kScales.least() / grid.divisor;
    scale = kScales.Round(extreme / top * grid.divisor) / grid.divisor;
  }
  return {std::max(scale, floor), -top, top, scale < floor};
}

QUARRY_ANY_DEVICE inline GroupGrid FitGroup(const GroupRange& range, const Grid& grid) {
  const float below = -range.low * range.low_share;
  const float above = range.high * range.high_share;
  if (grid.is_float()) return FitFloats(std::max(below, above), grid);
  const auto top = static_cast<float>(grid.top());
  const auto half = static_cast<float>(grid.middle());
  // Where a grid has one more level below zero than above, the larger extreme takes it, with a
  // negative scale if that is the positive one.
  const float exact = !grid.symmetric ? (above + below) / top
                      : above < below ? below / half
                                      : (grid.balanced ? above : -above) / half;
  const float rounded = RoundToHalf(exact);
  const float floor = RoundToHalf(kScaleFloor);
  const bool floored = std::abs(rounded) < floor;
  const float scale = !floored ? rounded : rounded < 0 ? -floor : floor;
  const float zero = grid.symmetric ? half : std::min(std::nearbyint(below / scale), top);
  return {scale, -zero, top - zero, floored};
}

struct ShareGradient {
  float low;
  float high;
};

// With G the gradient of the dequantized weights and rounding taken as the identity:
// `by_scale` = Σ G * (level - weight / scale), leaving out the quotient where a weight was clamped,
// and `clamped` = Σ G over those weights.
QUARRY_ANY_DEVICE inline ShareGradient DifferentiateShares(const GroupRange& range,
                                                           const Grid& grid,
                                                           const GroupGrid& fitted, float by_scale,
                                                           float clamped) {
  const float below = -range.low * range.low_share;
  const float above = range.high * range.high_share;
  const auto top = static_cast<float>(grid.top());
  // The next scale of a float grid is far enough away to spoil every offset.
  if (grid.is_float()) return {0, 0};
  if (grid.symmetric) {
    const float slope = fitted.floored ? 0 : by_scale / static_cast<float>(grid.middle());
    if (above < below) return {-slope * range.low, 0};
    return {0, (grid.balanced ? slope : -slope) * range.high};
  }
  const float slope = fitted.floored ? 0 : (by_scale + clamped * below / fitted.scale) / top;
  return {-range.low * (slope - clamped), slope * range.high};
}

QUARRY_ANY_DEVICE inline float StepShare(float share, float gradient, float rate) {
  return std::clamp(gradient > 0 ? share - rate : gradient < 0 ? share + rate : share, 0.0F, 1.0F);
}

struct RefinementRates {
  // For a gradient of the usual size: in levels, and as a share of the scale.
  float level;
  float scale;
  // The new gradient's share in the mean squares.
  float forgetting;
};

// How far a refined level may pass its grid's ends, and what keeps mean squares above zero.
inline constexpr float kHalfCell = 0.499F;
inline constexpr float kTinySquare = 1e-30F;

// An RMSprop step on a scale, with `by_scale` = Σ G * level.
QUARRY_ANY_DEVICE inline void StepScale(float by_scale, const RefinementRates& rates, float& scale,
                                        float& square) {
  const float pull = by_scale * scale;
  square = std::lerp(square, pull * pull + kTinySquare, rates.forgetting);
  scale *= 1 - rates.scale * pull / std::sqrt(square);
}

}  // namespace quarry
