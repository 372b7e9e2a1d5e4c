#include "stages/formats/mlc/rounding.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "stages/formats/mlc/rounding.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

template <bool kHalf>
HWY_INLINE Vec Cast(Vec x) {
  if constexpr (!kHalf) return x;
  return hn::PromoteTo(Floats(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), x));
}

// All scales come first, so that no group waits for its own.
template <bool kHalf>
void RoundGroups(const Grid& grid, std::span<const float> row, uint8_t* codes, float* scales) {
  const int64_t width = std::ssize(row);
  const int64_t groups = grid.Groups(width);
  const Vec middle = Splat(static_cast<float>(grid.middle()));
  const Vec top = hn::Add(middle, middle);
  for (int64_t group = 0; group < groups; ++group) {
    const float* own = &row[group * grid.group_size];
    Vec peak = Splat(0);
    Walk(grid.GroupSize(group, width),
         [&](auto at) HWY_ATTR { peak = hn::Max(peak, hn::Abs(at.Load(own))); });
    scales[group] = Largest(peak);
  }
  Walk(groups, [&](auto at) HWY_ATTR {
    at.Store(Cast<kHalf>(hn::Div(Cast<kHalf>(at.Load(scales)), middle)), scales);
  });
  for (int64_t group = 0; group < groups; ++group) {
    const float* own = &row[group * grid.group_size];
    uint8_t* to = codes + group * grid.group_size;
    const Vec scale = scales[group] > 0 ? Splat(scales[group]) : hn::Inf(Floats());
    Walk(grid.GroupSize(group, width), [&](auto at) HWY_ATTR {
      const Vec level = Cast<kHalf>(hn::Div(Cast<kHalf>(at.Load(own)), scale));
      at.Store(hn::Min(Cast<kHalf>(hn::Add(level, middle)), top), to);
    });
  }
}

}  // namespace

void RoundMlcRow(const mlc::Type& type, std::span<const float> row, uint8_t* codes, float* scales) {
  (type.half ? RoundGroups<true> : RoundGroups<false>)(type.grid(), row, codes, scales);
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(RoundMlcRow);

void mlc::RoundRow(const Type& type, std::span<const float> row, uint8_t* codes, float* scales) {
  HWY_DYNAMIC_DISPATCH(RoundMlcRow)(type, row, codes, scales);
}

}  // namespace quarry
#endif
