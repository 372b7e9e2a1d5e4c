#pragma once

#include <cstdint>
#include <span>

namespace quarry {

// The two floats of 16 bits.
enum class Narrow { kHalf, kBfloat };

// As many values as `floats` has. Shortening rounds to the nearest, or the even one of two.
void Widen(Narrow type, const uint16_t* bits, std::span<float> floats);
void Shorten(Narrow type, std::span<const float> floats, uint16_t* bits);

}  // namespace quarry
