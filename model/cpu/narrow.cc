#include "model/cpu/narrow.h"

#include "model/minifloat.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/cpu/narrow.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

// Plain loops, which the compiler vectorizes for each instruction set, serve for bf16.
HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;
using Bits = hn::Rebind<uint16_t, Floats>;
constexpr size_t kLanes = hn::MaxLanes(Floats());

void WidenAll(Narrow type, const uint16_t* bits, std::span<float> floats) {
  size_t i = 0;
  if (type == Narrow::kBfloat) {
    for (; i < floats.size(); ++i) floats[i] = DecodeBfloat(bits[i]);
  }
  for (; i + kLanes <= floats.size(); i += kLanes) {
    const auto halves = hn::BitCast(Halves(), hn::LoadU(Bits(), bits + i));
    hn::StoreU(hn::PromoteTo(Floats(), halves), Floats(), &floats[i]);
  }
  for (; i < floats.size(); ++i) floats[i] = DecodeHalf(bits[i]);
}

void ShortenAll(Narrow type, std::span<const float> floats, uint16_t* bits) {
  size_t i = 0;
  if (type == Narrow::kBfloat) {
    for (; i < floats.size(); ++i) bits[i] = EncodeBfloat(floats[i]);
  }
  for (; i + kLanes <= floats.size(); i += kLanes) {
    const auto halves = hn::DemoteTo(Halves(), hn::LoadU(Floats(), &floats[i]));
    hn::StoreU(hn::BitCast(Bits(), halves), Bits(), bits + i);
  }
  for (; i < floats.size(); ++i) bits[i] = EncodeHalf(floats[i]);
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(WidenAll);
HWY_EXPORT(ShortenAll);

void Widen(Narrow type, const uint16_t* bits, std::span<float> floats) {
  HWY_DYNAMIC_DISPATCH(WidenAll)(type, bits, floats);
}

void Shorten(Narrow type, std::span<const float> floats, uint16_t* bits) {
  HWY_DYNAMIC_DISPATCH(ShortenAll)(type, floats, bits);
}

}  // namespace quarry
#endif
