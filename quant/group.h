#pragma once

#include <algorithm>
#include <cmath>

#include "quant/grid.h"

namespace quarry {

// The arithmetic that SignRound does once for each group, apart from any device's loops.

// Subnormal in fp16.
inline constexpr float kScaleFloor = 1e-5F;

inline float RoundToHalf(float value) { return static_cast<_Float16>(value); }

// A group's fixed extremes (low <= 0 <= high), and the tuned share of each that its grid spans.
struct GroupRange {
  float low;
  float high;
  float low_share;
  float high_share;
};

// A weight is scale * level, with a whole level from `lowest` to `highest`. Its code is the level
// less `lowest`, so the zero point is -lowest.
struct GroupGrid {
  float scale;
  float lowest;
  float highest;
  bool floored;
};

inline GroupGrid FitGroup(const GroupRange& range, const Grid& grid) {
  const float below = -range.low * range.low_share;
  const float above = range.high * range.high_share;
  const auto top = static_cast<float>((1 << grid.bits) - 1);
  const float half = (top + 1) / 2;
  // A symmetric grid has one more level below zero than above. The larger extreme takes it, with a
  // negative scale if that is the positive one.
  const float exact = !grid.symmetric ? (above + below) / top
                      : above < below ? below / half
                                      : -above / half;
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
inline ShareGradient DifferentiateShares(const GroupRange& range, const Grid& grid,
                                         const GroupGrid& fitted, float by_scale, float clamped) {
  const float below = -range.low * range.low_share;
  const float above = range.high * range.high_share;
  const auto top = static_cast<float>((1 << grid.bits) - 1);
  if (grid.symmetric) {
    const float slope = fitted.floored ? 0 : 2 * by_scale / (top + 1);
    if (above < below) return {-slope * range.low, 0};
    return {0, -slope * range.high};
  }
  const float slope = fitted.floored ? 0 : (by_scale + clamped * below / fitted.scale) / top;
  return {-range.low * (slope - clamped), slope * range.high};
}

inline float StepShare(float share, float gradient, float rate) {
  return std::clamp(gradient > 0 ? share - rate : gradient < 0 ? share + rate : share, 0.0F, 1.0F);
}

}  // namespace quarry
