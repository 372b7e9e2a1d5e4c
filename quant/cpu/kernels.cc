#include "quant/cpu/kernels.h"

#include <array>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

// Rounds to a grid's nearest level, as if it had no ends.
class Rounder {
 public:
  HWY_INLINE explicit Rounder(const Grid& grid) : whole_(!grid.is_float()) {
    if (whole_) return;
    least_normal_ = grid.levels().least_normal();
    precision_ = 1 / static_cast<float>(1 << grid.levels().mantissa_bits);
  }

  // Adding a number whose last bit is the levels' step drops all below that.
  HWY_INLINE Vec operator()(Vec x) const {
    if (whole_) return hn::Round(x);
    const Vec large = hn::Mul(Step(x), Splat(0x1.8p23F));
    return hn::Sub(hn::Add(x, large), large);
  }

  // `offset` counts steps between the levels around x.
  HWY_INLINE Vec operator()(Vec x, Vec offset) const {
    return (*this)(hn::Add(x, whole_ ? offset : hn::Mul(offset, Step(x))));
  }

 private:
  HWY_INLINE Vec Step(Vec x) const {
    const Vec power = hn::And(hn::Max(hn::Abs(x), Splat(least_normal_)), hn::Inf(Floats()));
    return hn::Mul(power, Splat(precision_));
  }

  bool whole_;
  float least_normal_ = 0;
  float precision_ = 0;
};

struct Rounded {
  Vec quotient;
  Vec unclamped;
  Vec level;
};

// One group of a row, on its present grid.
struct Group {
  HWY_INLINE Group(const RoundingRow& row, int64_t index)
      : size(row.grid.GroupSize(index, row.size)),
        start(index * row.grid.group_size),
        weights(row.weights + start),
        offsets(row.offsets + start),
        fitted(FitGroup(row.ranges[index], row.grid)),
        round(row.grid) {}

  // A true division: multiplying by the reciprocal would flip ties.
  template <typename At>
  HWY_INLINE Rounded Round(At at) const {
    const Vec quotient = hn::Div(at.Load(weights), Splat(fitted.scale));
    const Vec unclamped = round(quotient, at.Load(offsets));
    return {quotient, unclamped, hn::Clamp(unclamped, Splat(fitted.lowest), Splat(fitted.highest))};
  }

  HWY_INLINE void Dequantize(float* row) const {
    Walk(size, [&](auto at) HWY_ATTR {
      at.Store(hn::Mul(Round(at).level, Splat(fitted.scale)), row + start);
    });
  }

  int64_t size;
  int64_t start;
  const float* weights;
  float* offsets;
  GroupGrid fitted;
  Rounder round;
};

int64_t Groups(const RoundingRow& row) { return row.grid.Groups(row.size); }

void Measure(const RoundingRow& row) {
  for (int64_t g = 0; g < Groups(row); ++g) {
    Vec below = Splat(0);
    Vec above = Splat(0);
    Walk(row.grid.GroupSize(g, row.size), [&](auto at) HWY_ATTR {
      const Vec weight = at.Load(row.weights + g * row.grid.group_size);
      below = hn::Max(below, hn::Neg(weight));
      above = hn::Max(above, weight);
    });
    row.ranges[g] = {-Largest(below), Largest(above), 1, 1};
  }
}

void Encode(const RoundingRow& row, uint8_t* codes, float* scales, uint8_t* zeros) {
  for (int64_t g = 0; g < Groups(row); ++g) {
    const Group group(row, g);
    scales[g] = group.fitted.scale;
    zeros[g] = ZeroPoint(group.fitted, row.grid);
    Walk(group.size, [&](auto at) HWY_ATTR {
      const Vec level = group.Round(at).level;
      if (!row.grid.is_float()) {
        at.Store(hn::Sub(level, Splat(group.fitted.lowest)), codes + group.start);
        return;
      }
      std::array<float, hn::MaxLanes(Floats())> levels{};
      hn::StoreU(level, Floats(), levels.data());
      for (size_t i = 0; i < at.count; ++i) {
        codes[group.start + at.index + i] = row.grid.levels().Encode(levels[i]);
      }
    });
  }
}

void Decode(const Grid& grid, const uint8_t* codes, const float* scales, const uint8_t* zeros,
            int64_t size, float* weights) {
  const std::array<float, 256>& levels = grid.number == Number::kFp8 ? kE4M3Values : kE2M1Values;
  for (int64_t g = 0, first = 0; first < size; ++g, first += grid.group_size) {
    const int64_t end = first + grid.GroupSize(g, size);
    const float scale = scales[g];
    const int zero = zeros[g];
    if (grid.is_float()) {
      for (int64_t i = first; i < end; ++i) weights[i] = levels[codes[i]] * scale;
    } else {
      for (int64_t i = first; i < end; ++i)
        weights[i] = static_cast<float>(codes[i] - zero) * scale;
    }
  }
}

void Dequantize(const RoundingRow& row, float* dequantized) {
  for (int64_t g = 0; g < Groups(row); ++g) Group(row, g).Dequantize(dequantized);
}

void SignStep(const RoundingRow& row, const float* gradient, float rate, float* dequantized) {
  for (int64_t g = 0; g < Groups(row); ++g) {
    const Group group(row, g);
    const Vec stride = Splat(group.fitted.scale < 0 ? -rate : rate);
    Vec by_scale = Splat(0);
    Vec clamped = Splat(0);
    Walk(group.size, [&](auto at) HWY_ATTR {
      const auto [quotient, unclamped, level] = group.Round(at);
      const Vec slope = at.Load(gradient + group.start);
      const auto inside = hn::Eq(unclamped, level);
      by_scale = hn::MulAdd(slope, hn::Sub(level, hn::IfThenElseZero(inside, quotient)), by_scale);
      clamped = hn::Add(clamped, hn::IfThenZeroElse(inside, slope));
      const auto moves = hn::And(inside, hn::Ne(slope, Splat(0)));
      const Vec step = hn::IfThenElseZero(moves, hn::IfNegativeThenNegOrUndefIfZero(slope, stride));
      at.Store(hn::Sub(at.Load(group.offsets), step), group.offsets);
    });
    GroupRange& range = row.ranges[g];
    const ShareGradient shares =
        DifferentiateShares(range, row.grid, group.fitted, Sum(by_scale), Sum(clamped));
    range.low_share = StepShare(range.low_share, shares.low, rate);
    range.high_share = StepShare(range.high_share, shares.high, rate);
    Group(row, g).Dequantize(dequantized);
  }
}

void RefineStep(const RefinedRow& row, const float* gradient, const RefinementRates& rates,
                float* dequantized) {
  for (int64_t g = 0, start = 0; start < row.size; ++g, start += row.grid.group_size) {
    const int64_t size = row.grid.GroupSize(g, row.size);
    float* levels = row.levels + start;
    float* squares = row.level_squares + start;
    float& scale = row.scales[g];
    Vec by_scale = Splat(0);
    Walk(size, [&](auto at) HWY_ATTR {
      by_scale = hn::MulAdd(at.Load(gradient + start), hn::Round(at.Load(levels)), by_scale);
    });
    StepScale(Sum(by_scale), rates, scale, row.scale_squares[g]);

    const Vec stride = Splat(std::copysign(rates.level, scale));
    const Vec stored = Splat(RoundToHalf(scale));
    Walk(size, [&](auto at) HWY_ATTR {
      const Vec slope = at.Load(gradient + start);
      const Vec old = at.Load(squares);
      const Vec square = hn::MulAdd(hn::Sub(hn::MulAdd(slope, slope, Splat(kTinySquare)), old),
                                    Splat(rates.forgetting), old);
      const Vec moved = hn::NegMulAdd(stride, hn::Div(slope, hn::Sqrt(square)), at.Load(levels));
      const Vec level =
          hn::Clamp(moved, Splat(row.lowest[g] - kHalfCell), Splat(row.highest[g] + kHalfCell));
      at.Store(square, squares);
      at.Store(level, levels);
      at.Store(hn::Mul(hn::Round(level), stored), dequantized + start);
    });
  }
}

void RoundColumns(const ColumnRun& run) {
  // Four vectors at once hide the latency of the sums.
  constexpr int kVectors = 4;
  constexpr int64_t kLanes = hn::MaxLanes(Floats());
  static_assert(kSolvedRows % (kVectors * kLanes) == 0);
  const Rounder round(run.grid);
  for (int64_t first = 0; first < kSolvedRows; first += kVectors * kLanes) {
    const auto at = [&](int64_t line, int vector)
                        HWY_ATTR { return Place<true>{line + first + vector * kLanes, kLanes}; };
    Vec costs[kVectors] = {};
    for (int64_t k = 0; k < run.columns; ++k) {
      Vec values[kVectors];
      for (int v = 0; v < kVectors; ++v) values[v] = at(k * kSolvedRows, v).Load(run.values);
      for (int64_t j = 0; run.feedback != nullptr && j < k; ++j) {
        const Vec share = Splat(run.feedback[k * run.feedback_stride + j]);
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          values[v] = hn::MulAdd(at(j * kSolvedRows, v).Load(run.errors), share, values[v]);
        }
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        const auto own = at(k * kSolvedRows, v);
        const auto grid = at(k * run.grid_stride, v);
        const Vec scale = grid.Load(run.scales);
        const Vec level = hn::Clamp(round(hn::Div(values[v], scale)), grid.Load(run.lowest),
                                    grid.Load(run.highest));
        const Vec miss = hn::NegMulAdd(level, scale, values[v]);
        costs[v] = hn::MulAdd(hn::Mul(miss, miss), Splat(run.importance[k]), costs[v]);
        own.Store(level, run.levels);
        own.Store(hn::NegMulAdd(level, scale, own.Load(run.weights)), run.errors);
      }
    }
    for (int v = 0; v < kVectors; ++v) at(0, v).Store(costs[v], run.costs);
  }
}

void AddMagnitudes(const float* x, int64_t size, float* sums) {
  Walk(size,
       [&](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(sums), hn::Abs(at.Load(x))), sums); });
}

void RaisePeaks(const float* x, float factor, int64_t size, float* peaks) {
  Walk(size, [&](auto at) HWY_ATTR {
    at.Store(hn::Max(at.Load(peaks), hn::Mul(hn::Abs(at.Load(x)), Splat(factor))), peaks);
  });
}

// Four vectors at once hide the latency of the maxima.
HWY_FLATTEN float Peak(const float* x, const float* factors, int64_t size) {
  constexpr int64_t kLanes = hn::MaxLanes(Floats());
  const auto size_at = [&](auto at)
                           HWY_ATTR { return hn::Abs(hn::Mul(at.Load(x), at.Load(factors))); };
  Vec peak = Splat(0);
  for (; size >= 4 * kLanes; size -= 4 * kLanes, x += 4 * kLanes, factors += 4 * kLanes) {
    const auto own = [&](int i) HWY_ATTR { return size_at(Place<true>{i * kLanes, kLanes}); };
    peak = hn::Max(peak, hn::Max(hn::Max(own(0), own(1)), hn::Max(own(2), own(3))));
  }
  Walk(size, [&](auto at) HWY_ATTR { peak = hn::Max(peak, size_at(at)); });
  return Largest(peak);
}

template <typename Byte, int kZero>
HWY_FLATTEN void ToBytes(const float* x, float factor, const float* factors, int64_t size,
                         Byte* bytes) {
  constexpr int64_t kLanes = hn::MaxLanes(Floats());
  const hn::Repartition<int16_t, Floats> halves;
  const hn::Repartition<Byte, Floats> all;
  const auto value = [&](auto at) HWY_ATTR {
    return hn::MulAdd(hn::Mul(at.Load(x), at.Load(factors)), Splat(factor), Splat(kZero));
  };
  // Narrowing is cheaper for a whole vector of bytes.
  for (; size >= 4 * kLanes; size -= 4 * kLanes) {
    const auto own = [&](int i) HWY_ATTR {
      return hn::NearestInt(value(Place<true>{i * kLanes, kLanes}));
    };
    hn::StoreU(hn::OrderedDemote2To(all, hn::OrderedDemote2To(halves, own(0), own(1)),
                                    hn::OrderedDemote2To(halves, own(2), own(3))),
               all, bytes);
    x += 4 * kLanes;
    factors += 4 * kLanes;
    bytes += 4 * kLanes;
  }
  Walk(size, [&](auto at) HWY_ATTR { at.Store(value(at), bytes); });
}

void FromSums(const int32_t* sums, float factor, const float* factors, int64_t size, bool add,
              float* y) {
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec value = hn::Mul(at.Convert(sums), Splat(factor));
    at.Store(hn::MulAdd(value, at.Load(factors), add ? at.Load(y) : Splat(0)), y);
  });
}

}  // namespace

const QuantKernels* QuantKernelTable() {
  static constexpr QuantKernels kTable = {Measure,
                                          Encode,
                                          Dequantize,
                                          Decode,
                                          SignStep,
                                          RefineStep,
                                          RoundColumns,
                                          AddMagnitudes,
                                          RaisePeaks,
                                          Peak,
                                          ToBytes<uint8_t, 128>,
                                          ToBytes<int8_t, 0>,
                                          FromSums};
  return &kTable;
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(QuantKernelTable);

const QuantKernels& GetQuantKernels() { return *HWY_DYNAMIC_DISPATCH(QuantKernelTable)(); }

}  // namespace quarry
#endif
