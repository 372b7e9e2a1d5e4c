#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "model/any_device.h"

namespace quarry {

// A float of 8 bits or fewer, with subnormals but no infinities.
struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  float largest;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr float least_normal() const { return 2.0F / static_cast<float>(1 << bias()); }
  constexpr float least() const { return least_normal() / static_cast<float>(1 << mantissa_bits); }

  // Between its values around this one.
  QUARRY_ANY_DEVICE float Step(float value) const {
    return std::ldexp(1.0F, std::ilogb(std::max(std::abs(value), least_normal())) - mantissa_bits);
  }

  // The nearest value, or the even one of two.
  QUARRY_ANY_DEVICE float Round(float value) const {
    const float step = Step(value);
    return std::clamp(std::nearbyint(value / step) * step, -largest, largest);
  }

  // `value` must be one of its values.
  QUARRY_ANY_DEVICE uint8_t Encode(float value) const {
    const float size = std::abs(value);
    const uint32_t code = size < least_normal()
                              ? static_cast<uint32_t>(size / least())
                              : (std::bit_cast<uint32_t>(size) >> (23 - mantissa_bits)) -
                                    ((127 - bias()) << mantissa_bits);
    return code | (value < 0 ? sign_bit() : 0);
  }

  constexpr float Decode(uint8_t code) const {
    const int exponent = (code & (sign_bit() - 1)) >> mantissa_bits;
    const int mantissa = code & ((1 << mantissa_bits) - 1);
    const int steps =
        exponent == 0 ? mantissa : ((1 << mantissa_bits) + mantissa) << (exponent - 1);
    const float size = static_cast<float>(steps) * least();
    if (size > largest) return std::numeric_limits<float>::quiet_NaN();
    return (code & sign_bit()) != 0 ? -size : size;
  }

  // By code.
  constexpr std::array<float, 256> Values() const {
    std::array<float, 256> values{};
    for (int code = 0; code < 2 * sign_bit(); ++code) values[code] = Decode(code);
    return values;
  }

  constexpr int sign_bit() const { return 1 << (exponent_bits + mantissa_bits); }
};

inline constexpr Minifloat kE2M1{2, 1, 6};
inline constexpr Minifloat kE4M3{4, 3, 448};
inline constexpr std::array<float, 256> kE2M1Values = kE2M1.Values();
inline constexpr std::array<float, 256> kE4M3Values = kE4M3.Values();

// A power of two, held as its biased exponent.
inline uint8_t EncodeE8M0(float value) { return std::ilogb(value) + 127; }
inline float DecodeE8M0(uint8_t code) { return std::ldexp(1.0F, code - 127); }

inline uint16_t EncodeHalf(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}
inline float DecodeHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

inline uint16_t EncodeBfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}
inline float DecodeBfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace quarry
