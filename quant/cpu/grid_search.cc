#include "quant/cpu/grid_search.h"

#include <algorithm>
#include <vector>

#include "quant/group.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/grid_search.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kCandidates = 16;

// By how many levels a candidate's range exceeds the grid. A coarse grid gains by clipping, and a
// fine one only by levels that happen to lie near the weights.
float Excess(const Grid& grid, int candidate) {
  const float excess = grid.bits == 8 ? 0.4F * static_cast<float>(candidate - 13)
                                      : 0.17F * static_cast<float>(candidate - 6);
  return grid.symmetric ? 0.75F * excess : excess;
}

// A grid on trial, with the weighted sums of each miss times itself, and times its weight.
struct Trial {
  Vec inverse;
  Vec zero;
  Vec squares = Splat(0);
  Vec products = Splat(0);
};

// Groups side by side, one to a lane, so that no sum crosses lanes.
class Groups {
 public:
  explicit Groups(const Grid& grid)
      : grid_(grid),
        top_(static_cast<float>(grid.top())),
        values_(grid.group_size * kLanes),
        importance_(values_.size()) {}

  void Search(const float* weights, int64_t count, float* scales, uint8_t* zeros) {
    Take(weights, count);
    Vec least = hn::Inf(Floats());
    Vec scale = Splat(0);
    Vec zero = Splat(0);
    // Two at once hide the latency of the sums.
    for (int candidate = 0; candidate < kCandidates; candidate += 2) {
      Trial trials[2] = {Begin(candidate), Begin(candidate + 1)};
      for (size_t i = 0; i < values_.size(); i += kLanes) {
        Add(i, trials[0]);
        Add(i, trials[1]);
      }
      for (const Trial& trial : trials) {
        const auto [error, fitted] = Fit(trial);
        const auto better = hn::Lt(error, least);
        least = hn::IfThenElse(better, error, least);
        scale = hn::IfThenElse(better, fitted, scale);
        zero = hn::IfThenElse(better, trial.zero, zero);
      }
    }
    const Vec size = hn::Clamp(hn::Abs(scale), Splat(kScaleFloor), Splat(65504));
    const auto half = hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), hn::CopySign(size, scale));
    const Place<false> own{0, static_cast<size_t>(count)};
    own.Store(hn::PromoteTo(Floats(), half), scales);
    own.Store(zero, zeros);
  }

  void Encode(const float* weights, float scale, uint8_t zero, uint8_t* codes) const {
    const Vec inverse = Splat(1 / scale);
    Walk(grid_.group_size, [&](auto at) HWY_ATTR {
      at.Store(hn::Min(hn::MulAdd(at.Load(weights), inverse, Splat(zero)), Splat(top_)), codes);
    });
  }

 private:
  struct Fitted {
    Vec error;
    Vec scale;
  };

  void Take(const float* weights, int64_t count) {
    const int64_t size = grid_.group_size;
    for (int64_t lane = 0; lane < count; ++lane) {
      for (int64_t i = 0; i < size; ++i) values_[i * kLanes + lane] = weights[lane * size + i];
    }
    Vec squares = low_ = high_ = energy_ = Splat(0);
    Walk(std::ssize(values_), [&](auto at) HWY_ATTR {
      const Vec x = at.Load(values_.data());
      low_ = hn::Min(low_, x);
      high_ = hn::Max(high_, x);
      squares = hn::MulAdd(x, x, squares);
    });
    const Vec typical = hn::Sqrt(hn::Div(squares, Splat(static_cast<float>(size))));
    Walk(std::ssize(values_), [&](auto at) HWY_ATTR {
      const Vec x = at.Load(values_.data());
      const Vec importance = hn::Add(typical, hn::Abs(x));
      at.Store(importance, importance_.data());
      energy_ = hn::MulAdd(hn::Mul(importance, x), x, energy_);
    });
  }

  HWY_INLINE Trial Begin(int candidate) const {
    const float levels = grid_.symmetric ? static_cast<float>(grid_.middle()) : top_;
    const Vec span = grid_.symmetric ? hn::Max(high_, hn::Neg(low_)) : hn::Sub(high_, low_);
    const Vec inverse =
        hn::Min(hn::Div(Splat(levels + Excess(grid_, candidate)), span), Splat(1 / kScaleFloor));
    if (grid_.balanced) return {inverse, Splat(levels)};
    if (grid_.symmetric) {
      // The larger extreme takes the level that has no mirror image.
      return {hn::IfThenElse(hn::Gt(high_, hn::Neg(low_)), hn::Neg(inverse), inverse),
              Splat(levels)};
    }
    const Vec zero =
        hn::Mul(hn::NegMulAdd(hn::Add(low_, high_), inverse, Splat(top_)), Splat(0.5F));
    return {inverse, hn::Clamp(hn::Round(zero), Splat(0), Splat(top_))};
  }

  HWY_INLINE void Add(size_t i, Trial& trial) const {
    const Vec x = hn::LoadU(Floats(), &values_[i]);
    const Vec exact = hn::MulAdd(x, trial.inverse, trial.zero);
    const Vec miss = hn::Sub(exact, hn::Clamp(hn::Round(exact), Splat(0), Splat(top_)));
    const Vec weighted = hn::Mul(miss, hn::LoadU(Floats(), &importance_[i]));
    trial.squares = hn::MulAdd(weighted, miss, trial.squares);
    trial.products = hn::MulAdd(weighted, x, trial.products);
  }

  // Least squares for the scale. It works from the misses, which at 8 bits would drown in sums of
  // the levels themselves.
  HWY_INLINE Fitted Fit(const Trial& trial) const {
    const Vec square = hn::Mul(trial.inverse, trial.inverse);
    const Vec along = hn::MulSub(trial.products, trial.inverse, trial.squares);
    const Vec levels = hn::Sub(hn::MulSub(energy_, square, trial.squares), hn::Add(along, along));
    // If all weights round to zero, there is nothing to fit.
    const Vec stretch = hn::IfThenElseZero(hn::Gt(levels, hn::Mul(trial.squares, Splat(0.01F))),
                                           hn::Div(along, levels));
    return {hn::Div(hn::NegMulAdd(stretch, along, trial.squares), square),
            hn::Div(hn::Add(Splat(1), stretch), trial.inverse)};
  }

  Grid grid_;
  float top_;
  std::vector<float> values_;
  std::vector<float> importance_;
  Vec low_;
  Vec high_;
  // The weighted sum of squares.
  Vec energy_;
};

}  // namespace

void SearchAll(const Grid& grid, const float* weights, int64_t groups, uint8_t* codes,
               float* scales, uint8_t* zeros) {
  Groups lanes(grid);
  for (int64_t first = 0; first < groups; first += kLanes) {
    const int64_t count = std::min(kLanes, groups - first);
    lanes.Search(weights + first * grid.group_size, count, scales + first, zeros + first);
    for (int64_t g = first; g < first + count; ++g) {
      lanes.Encode(weights + g * grid.group_size, scales[g], zeros[g], codes + g * grid.group_size);
    }
  }
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(SearchAll);

void SearchGrids(const Grid& grid, const float* weights, int64_t groups, uint8_t* codes,
                 float* scales, uint8_t* zeros) {
  HWY_DYNAMIC_DISPATCH(SearchAll)(grid, weights, groups, codes, scales, zeros);
}

}  // namespace quarry
#endif
