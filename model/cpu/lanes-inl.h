// Helpers for Highway kernels. Included once for each instruction set, hence the toggling guard.
#if defined(QUARRY_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUARRY_LANES_INL_H
#undef QUARRY_LANES_INL_H
#else
#define QUARRY_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;

HWY_INLINE Vec Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE float Sum(Vec v) { return hn::ReduceSum(Floats(), v); }
HWY_INLINE float Largest(Vec v) { return hn::ReduceMax(Floats(), v); }

// One vector's place in arrays that are walked together. The last may be short.
template <bool kWhole>
struct Place {
  int64_t index;
  size_t count;

  // Lanes past the end read as `rest`.
  HWY_INLINE Vec Load(const float* array, float rest = 0) const {
    if constexpr (kWhole) return hn::LoadU(Floats(), array + index);
    return hn::LoadNOr(Splat(rest), Floats(), array + index, count);
  }

  HWY_INLINE Vec Convert(const int32_t* array) const {
    const hn::RebindToSigned<Floats> ints;
    return hn::ConvertTo(
        Floats(), kWhole ? hn::LoadU(ints, array + index) : hn::LoadN(ints, array + index, count));
  }

  HWY_INLINE void Store(Vec v, float* array) const { Put(v, Floats(), array); }

  // Rounds to the nearest value of the type.
  template <typename Byte>
  HWY_INLINE void Store(Vec v, Byte* array) const {
    const hn::Rebind<Byte, Floats> bytes;
    Put(hn::DemoteTo(bytes, hn::NearestInt(v)), bytes, array);
  }

  template <typename V, typename D, typename T>
  HWY_INLINE void Put(V v, D tag, T* array) const {
    if constexpr (kWhole) {
      hn::StoreU(v, tag, array + index);
    } else {
      hn::StoreN(v, tag, array + index, count);
    }
  }
};

// Calls `visit(place)` for each vector of `size` floats.
template <typename Visit>
HWY_INLINE void Walk(int64_t size, const Visit& visit) {
  const size_t lanes = hn::Lanes(Floats());
  int64_t i = 0;
  for (; i + static_cast<int64_t>(lanes) <= size; i += lanes) visit(Place<true>{i, lanes});
  if (i < size) visit(Place<false>{i, static_cast<size_t>(size - i)});
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
