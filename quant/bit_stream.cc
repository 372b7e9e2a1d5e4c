#include "quant/bit_stream.h"

#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace quarry {
namespace {

// The lowest `bits` of each lane of `width` bits.
constexpr uint64_t Lanes(int width, int bits) {
  uint64_t mask = 0;
  for (int at = 0; at < 64; at += width) mask |= ((uint64_t{1} << bits) - 1) << at;
  return mask;
}

// Eight values are joined in pairs, fours and eights. This is the step for kCount at a time.
template <int kBits, int kCount>
struct Join {
  static constexpr uint64_t kLow = Lanes(16 * kCount, kBits* kCount);
  static constexpr int kGap = (8 - kBits) * kCount;

  static uint64_t Close(uint64_t x) { return (x & kLow) | ((x & ~kLow) >> kGap); }
  static uint64_t Open(uint64_t x) { return (x & kLow) | ((x & ~kLow) << kGap); }
};

template <typename Visit>
void WithBits(int bits, const Visit& visit) {
  if (bits == 2) return visit(std::integral_constant<int, 2>());
  if (bits == 3) return visit(std::integral_constant<int, 3>());
  if (bits == 4) return visit(std::integral_constant<int, 4>());
  if (bits == 8) return visit(std::integral_constant<int, 8>());
  throw std::invalid_argument("codes must have 2, 3, 4 or 8 bits");
}

}  // namespace

void PackBits(std::span<const uint8_t> values, int bits, uint32_t* words) {
  WithBits(bits, [=]<int kBits>(std::integral_constant<int, kBits>) {
    auto* bytes = reinterpret_cast<uint8_t*>(words);
    if (kBits == 8) return static_cast<void>(std::memcpy(bytes, values.data(), values.size()));
    for (size_t i = 0; i < values.size() / 8; ++i) {
      uint64_t x = 0;
      std::memcpy(&x, &values[8 * i], 8);
      x = Join<kBits, 4>::Close(Join<kBits, 2>::Close(Join<kBits, 1>::Close(x)));
      std::memcpy(bytes + kBits * i, &x, kBits);
    }
  });
}

void UnpackBits(const uint32_t* words, int bits, std::span<uint8_t> values) {
  WithBits(bits, [=]<int kBits>(std::integral_constant<int, kBits>) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(words);
    for (size_t i = 0; i < values.size() / 8; ++i) {
      uint64_t x = 0;
      std::memcpy(&x, bytes + kBits * i, kBits);
      x = Join<kBits, 1>::Open(Join<kBits, 2>::Open(Join<kBits, 4>::Open(x)));
      std::memcpy(&values[8 * i], &x, 8);
    }
  });
}

std::vector<uint32_t> PackBits(std::span<const uint8_t> values, int bits) {
  std::vector<uint32_t> words(values.size() * bits / 32);
  PackBits(values, bits, words.data());
  return words;
}

std::vector<uint8_t> UnpackBits(std::span<const uint32_t> words, int bits) {
  std::vector<uint8_t> values(words.size() * 32 / bits);
  UnpackBits(words.data(), bits, values);
  return values;
}

}  // namespace quarry
