#pragma once

#include <cstdint>
#include <span>

namespace quarry {

// Values of `bits` bits each, lowest bits first, in 32-bit words that lie `stride` apart. The
// number of values is a multiple of 32, so that they fill whole words.

inline void PackBits(std::span<const uint8_t> values, int bits, uint32_t* words, int64_t stride) {
  uint64_t pending = 0;
  int filled = 0;
  int64_t word = 0;
  for (const uint8_t value : values) {
    pending |= uint64_t{value} << filled;
    filled += bits;
    if (filled >= 32) {
      words[word++ * stride] = static_cast<uint32_t>(pending);
      pending >>= 32;
      filled -= 32;
    }
  }
}

inline void UnpackBits(const uint32_t* words, int64_t stride, int bits, std::span<uint8_t> values) {
  uint64_t pending = 0;
  int filled = 0;
  int64_t word = 0;
  for (uint8_t& value : values) {
    if (filled < bits) {
      pending |= uint64_t{words[word++ * stride]} << filled;
      filled += 32;
    }
    value = pending & ((1U << bits) - 1);
    pending >>= bits;
    filled -= bits;
  }
}

}  // namespace quarry
