#include "model/cpu/short_kernels.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/cpu/short_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {

float NarrowFinely(const float* x, const float* factors, int64_t size, int16_t* shorts) {
  // Its square is just below 2³¹.
  constexpr float kLength = 46000;
  constexpr float kLargest = 32700;
  // Each sum waits for the one before, so two take turns.
  Vec squares = Splat(0);
  Vec others = Splat(0);
  Vec top = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec value = hn::Mul(at.Load(x), at.Load(factors));
    const Vec sum = hn::MulAdd(value, value, squares);
    squares = others;
    others = sum;
    top = hn::Max(top, hn::Abs(value));
  });
  const float step = std::max(std::sqrt(Sum(hn::Add(squares, others)) + 1e-30F) / kLength,
                              Largest(top) / kLargest);
  const Vec inverse = Splat(1 / step);
  Walk(size, [&](auto at) HWY_ATTR {
    at.Store(hn::Mul(hn::Mul(at.Load(x), at.Load(factors)), inverse), shorts);
  });
  return step;
}

float Narrow(const float* x, const float* factors, int64_t size, int16_t* shorts) {
  if (factors != nullptr) return NarrowFinely(x, factors, size, shorts);
  constexpr float kLength = 32000;
  Vec squares = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR { squares = hn::MulAdd(at.Load(x), at.Load(x), squares); });
  const float step = std::sqrt(Sum(squares) + 1e-30F) / kLength;
  const Vec inverse = Splat(1 / step);
  Walk(size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(x), inverse), shorts); });
  return step;
}

namespace {

// Each lane holds a pair of shorts.
using Pairs = hn::RebindToSigned<Floats>;
using Sums = hn::Vec<Pairs>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int64_t kPanel = 2 * kLanes;

// Two vectors of sums for one row.
struct RowSums {
  HWY_INLINE void Add(const int16_t* x, Sums left_weights, Sums right_weights) {
    const hn::Repartition<int16_t, Floats> shorts;
    int32_t pair = 0;
    std::memcpy(&pair, x, sizeof(pair));
    const auto own = hn::BitCast(shorts, hn::Set(Pairs(), pair));
    left = hn::Add(left, hn::WidenMulPairwiseAdd(Pairs(), own, hn::BitCast(shorts, left_weights)));
    right =
        hn::Add(right, hn::WidenMulPairwiseAdd(Pairs(), own, hn::BitCast(shorts, right_weights)));
  }

  // Clang would compile an implicit one for no target.
  RowSums() : left(hn::Zero(Pairs())), right(left) {}

  Sums left;
  Sums right;
};

// `panel` is [pairs, kPanel], and `sums` [kShortRows, kPanel].
HWY_NOINLINE void MultiplyPanel(const int16_t* x, const int32_t* panel, int64_t pairs,
                                int32_t* sums) {
  RowSums rows[kShortRows];
  for (int64_t k = 0; k < pairs; ++k, panel += kPanel, x += 2) {
    const Sums left = hn::Load(Pairs(), panel);
    const Sums right = hn::Load(Pairs(), panel + kLanes);
    HWY_UNROLL(6)
    for (int i = 0; i < kShortRows; ++i) rows[i].Add(x + 2 * i * pairs, left, right);
  }
  HWY_UNROLL(6)
  for (int i = 0; i < kShortRows; ++i) {
    hn::StoreU(rows[i].left, Pairs(), sums + i * kPanel);
    hn::StoreU(rows[i].right, Pairs(), sums + i * kPanel + kLanes);
  }
}

}  // namespace

void MultiplyAll(const ShortProduct& p) {
  const int64_t pairs = (p.depth + 1) / 2;
  const auto panels = hwy::AllocateAligned<int32_t>((p.columns + kPanel) * pairs);
  if (!panels) throw std::bad_alloc();
  std::vector<float> steps(p.columns);
  std::vector<int16_t> row(2 * pairs);
  for (int64_t column = 0; column < p.columns; ++column) {
    steps[column] = Narrow(p.weights + column * p.weight_stride, p.factors, p.depth, row.data());
    int32_t* own = &panels[column / kPanel * kPanel * pairs + column % kPanel];
    for (int64_t k = 0; k < pairs; ++k) std::memcpy(own + k * kPanel, &row[2 * k], sizeof(int32_t));
  }

  int32_t sums[kShortRows * kPanel];
  for (int64_t first = 0; first < p.rows; first += kShortRows) {
    for (int64_t column = 0; column < p.columns; column += kPanel) {
      MultiplyPanel(p.x + 2 * first * pairs, &panels[column * pairs], pairs, sums);
      for (int64_t i = 0; i < std::min(kShortRows, p.rows - first); ++i) {
        float* y = p.y + (first + i) * p.y_stride + column;
        Walk(std::min(kPanel, p.columns - column), [&](auto at) HWY_ATTR {
          const Vec value = hn::Mul(at.Convert(sums + i * kPanel), Splat(p.steps[first + i]));
          at.Store(hn::MulAdd(value, at.Load(&steps[column]), p.add ? at.Load(y) : Splat(0)), y);
        });
      }
    }
  }
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(Narrow);
HWY_EXPORT(MultiplyAll);

float ToShorts(const float* x, const float* factors, int64_t size, int16_t* shorts) {
  return HWY_DYNAMIC_DISPATCH(Narrow)(x, factors, size, shorts);
}

void MultiplyShorts(const ShortProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyAll)(product); }

}  // namespace quarry
#endif
