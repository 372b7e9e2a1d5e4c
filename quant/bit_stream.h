#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace quarry {

// Values of 2, 3, 4 or 8 bits each, lowest bits first, in 32-bit words. The values fill whole
// words.
void PackBits(std::span<const uint8_t> values, int bits, uint32_t* words);
void UnpackBits(const uint32_t* words, int bits, std::span<uint8_t> values);

std::vector<uint32_t> PackBits(std::span<const uint8_t> values, int bits);
std::vector<uint8_t> UnpackBits(std::span<const uint32_t> words, int bits);

}  // namespace quarry
