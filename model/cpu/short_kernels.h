#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace quarry {

// The inner loops of products in 16-bit integers, which oneDNN lacks. They use Winograd's inner
// product: with a, b the halves of one row and c, d those of the other,
//   a·c + b·d = (a + d)·(b + c) - a·b - c·d.
// That trades every other multiplication for an addition, for which a CPU has more units. It is
// exact, as sums may wrap around.

// A panel of this size stays in the first cache.
inline constexpr int64_t kShortDepth = 192;
inline constexpr int64_t kShortColumns = 64;

// Up to kShortDepth values of a row, as multiples of a step. No product of two runs can overflow.
struct ShortRun {
  std::array<int16_t, kShortDepth> values;
  float step;
  // The product of its halves.
  int32_t excess;
};

// Runs of up to kShortColumns rows of the right operand, side by side.
struct alignas(64) ShortPanel {
  std::array<int32_t, kShortDepth / 2 * kShortColumns> pairs;
  std::array<float, kShortColumns> steps;
  std::array<int32_t, kShortColumns> excesses;
  int64_t depth;
};

// These take the values times `factors`, unless that is null.
void ToShorts(const float* x, const float* factors, int64_t depth, ShortRun& run);
void ToPanel(const float* weights, int64_t stride, int64_t rows, const float* factors,
             int64_t depth, ShortPanel& panel);

// The first `columns` of y = x * panelᵀ, or of y += that.
void MultiplyShorts(std::span<const ShortRun> x, const ShortPanel& panel, int64_t columns, float* y,
                    int64_t stride, bool add);

}  // namespace quarry
