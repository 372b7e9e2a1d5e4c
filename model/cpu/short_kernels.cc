#include "model/cpu/short_kernels.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/cpu/short_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

// Each lane holds a pair of shorts.
using Pairs = hn::RebindToSigned<Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int64_t kVectors = kShortColumns / kLanes;
// The floats in a cache line. Rows lie too far apart for the CPU to fetch them ahead by itself.
constexpr int64_t kLine = 16;

// A run is filled up with zeros to two halves of whole pairs.
int64_t PairsInHalf(int64_t depth) { return (depth + 3) / 4; }

HWY_INLINE int32_t PairAt(const ShortRun& run, int64_t pair) {
  int32_t both = 0;
  std::memcpy(&both, &run.values[2 * pair], sizeof(both));
  return both;
}

template <typename Load>
HWY_INLINE void Round(const Load& load, int64_t depth, ShortRun& run) {
  // Its square is just below 2³¹.
  constexpr float kLength = 46000;
  // The sum of two fits a short.
  constexpr float kLargest = 16380;
  // Each sum waits for the one before, so two take turns.
  Vec squares = Splat(0);
  Vec others = Splat(0);
  Vec top = Splat(0);
  Walk(depth, [&](auto at) HWY_ATTR {
    const Vec value = load(at);
    const Vec sum = hn::MulAdd(value, value, squares);
    squares = others;
    others = sum;
    top = hn::Max(top, hn::Abs(value));
  });
  run.step = std::max(std::sqrt(Sum(hn::Add(squares, others)) + 1e-30F) * (1 / kLength),
                      Largest(top) * (1 / kLargest));
  const Vec inverse = Splat(1 / run.step);
  int16_t* values = run.values.data();
  Walk(depth, [&](auto at) HWY_ATTR { at.Store(hn::Mul(load(at), inverse), values); });
  const int64_t half = 2 * PairsInHalf(depth);
  std::fill(values + depth, values + 2 * half, 0);
  uint32_t excess = 0;
  for (int64_t i = 0; i < half; ++i) excess += values[i] * values[half + i];
  run.excess = static_cast<int32_t>(excess);
}

}  // namespace

void FillRun(const float* x, const float* factors, int64_t depth, ShortRun& run) {
  if (factors == nullptr) return Round([&](auto at) HWY_ATTR { return at.Load(x); }, depth, run);
  Round([&](auto at) HWY_ATTR { return hn::Mul(at.Load(x), at.Load(factors)); }, depth, run);
}

void FillPanel(const float* weights, int64_t stride, int64_t rows, const float* factors,
               int64_t depth, ShortPanel& panel) {
  constexpr int64_t kAhead = 3;
  const auto row = [&](int64_t i) { return weights + std::min(i, rows - 1) * stride; };
  std::array<ShortRun, kLine> runs;
  panel.depth = depth;
  for (int64_t first = 0; first < kShortColumns; first += kLine) {
    for (int64_t i = 0; i < kLine; ++i) {
      for (int64_t k = 0; k < depth; k += kLine) hwy::Prefetch(row(first + i + kAhead) + k);
      FillRun(row(first + i), factors, depth, runs[i]);
      panel.steps[first + i] = runs[i].step;
      panel.excesses[first + i] = runs[i].excess;
    }
    for (int64_t pair = 0; pair < 2 * PairsInHalf(depth); ++pair) {
      for (int64_t i = 0; i < kLine; ++i)
        panel.pairs[pair * kShortColumns + first + i] = PairAt(runs[i], pair);
    }
  }
}

namespace {

// With one row at a time, weights come straight from memory, and few instructions are only loads.
template <bool kAdd>
HWY_INLINE void MultiplyRun(const ShortRun& x, const ShortPanel& panel, float* y) {
  const auto load = [](const int32_t* pairs) HWY_ATTR { return hn::Load(Pairs(), pairs); };
  const auto shorts = [](auto pairs) HWY_ATTR { return hn::BitCast(Shorts(), pairs); };
  hn::Vec<Pairs> sums[kVectors];
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kVectors; ++i)
    sums[i] = hn::Sub(hn::Set(Pairs(), -x.excess), load(&panel.excesses[i * kLanes]));

  const int64_t half = PairsInHalf(panel.depth);
  const int32_t* c = panel.pairs.data();
  const int32_t* d = c + half * kShortColumns;
  for (int64_t pair = 0; pair < half; ++pair, c += kShortColumns, d += kShortColumns) {
    const auto a = shorts(hn::Set(Pairs(), PairAt(x, pair)));
    const auto b = shorts(hn::Set(Pairs(), PairAt(x, half + pair)));
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kVectors; ++i) {
      const auto left = hn::Add(a, shorts(load(d + i * kLanes)));
      const auto right = hn::Add(b, shorts(load(c + i * kLanes)));
      sums[i] = hn::Add(sums[i], hn::WidenMulPairwiseAdd(Pairs(), left, right));
    }
  }

  const Vec step = Splat(x.step);
  HWY_UNROLL(16)
  for (int64_t i = 0; i < kVectors; ++i) {
    const Vec value = hn::Mul(hn::ConvertTo(Floats(), sums[i]), step);
    const Vec steps = hn::Load(Floats(), &panel.steps[i * kLanes]);
    float* own = y + i * kLanes;
    hn::StoreU(kAdd ? hn::MulAdd(value, steps, hn::LoadU(Floats(), own)) : hn::Mul(value, steps),
               Floats(), own);
  }
}

template <bool kAdd>
HWY_NOINLINE void MultiplyRuns(std::span<const ShortRun> x, const ShortPanel& panel, float* y,
                               int64_t stride) {
  for (const ShortRun& run : x) {
    for (int64_t i = 0; i < kShortColumns; i += kLine) hwy::Prefetch(y + i);
    MultiplyRun<kAdd>(run, panel, y);
    y += stride;
  }
}

}  // namespace

void MultiplyAll(std::span<const ShortRun> x, const ShortPanel& panel, int64_t columns, float* y,
                 int64_t stride, bool add) {
  const auto multiply = add ? MultiplyRuns<true> : MultiplyRuns<false>;
  if (columns == kShortColumns) return multiply(x, panel, y, stride);
  std::array<float, kShortColumns> whole{};
  for (size_t row = 0; row < x.size(); ++row, y += stride) {
    if (add) std::copy_n(y, columns, whole.data());
    multiply(x.subspan(row, 1), panel, whole.data(), 0);
    std::copy_n(whole.data(), columns, y);
  }
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(FillRun);
HWY_EXPORT(FillPanel);
HWY_EXPORT(MultiplyAll);

void ToShorts(const float* x, const float* factors, int64_t depth, ShortRun& run) {
  HWY_DYNAMIC_DISPATCH(FillRun)(x, factors, depth, run);
}

void ToPanel(const float* weights, int64_t stride, int64_t rows, const float* factors,
             int64_t depth, ShortPanel& panel) {
  HWY_DYNAMIC_DISPATCH(FillPanel)(weights, stride, rows, factors, depth, panel);
}

void MultiplyShorts(std::span<const ShortRun> x, const ShortPanel& panel, int64_t columns, float* y,
                    int64_t stride, bool add) {
  HWY_DYNAMIC_DISPATCH(MultiplyAll)(x, panel, columns, y, stride, add);
}

}  // namespace quarry
#endif
