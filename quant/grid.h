#pragma once

#include <algorithm>
#include <cstdint>

#include "model/minifloat.h"

namespace quarry {

// What a code stands for, and what a scale may be. Jobs store these by value.
enum class Number {
  // code - zero, with an fp16 scale.
  kInteger,
  // E4M3, with an fp16 scale.
  kFp8,
  // E2M1, with a power of two.
  kMxfp4,
  // E2M1, with an E4M3 scale over the grid's divisor.
  kNvfp4
};

// The values that a layer's weights may take: scale * level, with one scale and one zero for each
// `group_size` consecutive inputs of a row. A row's last group may be short.
struct Grid {
  int bits = 4;
  int64_t group_size = 128;
  // For integers, the zero is 2^(bits - 1), and scales may be negative. Floats have no zero point.
  bool symmetric = true;
  Number number = Number::kInteger;
  // A power of two, shared by a LayerSet, which brings its scales into E4M3's range.
  float divisor = 1;
  // Of a symmetric integer grid: it has as many levels below zero as above, and positive scales. So
  // the zero is one less, and the highest code is not used.
  bool balanced = false;

  constexpr int64_t Groups(int64_t inputs) const { return (inputs + group_size - 1) / group_size; }
  constexpr int64_t GroupSize(int64_t group, int64_t inputs) const {
    return std::min(group_size, inputs - group * group_size);
  }

  // Of an integer grid: the highest code, and the zero if it is symmetric.
  constexpr int top() const { return (1 << bits) - (balanced ? 2 : 1); }
  constexpr int middle() const { return (top() + 1) / 2; }

  constexpr bool is_float() const { return number != Number::kInteger; }
  // Of a float grid.
  constexpr Minifloat levels() const {
    // Device code cannot refer to the constants themselves.
    constexpr Minifloat kWide = kE4M3;
    constexpr Minifloat kNarrow = kE2M1;
    return number == Number::kFp8 ? kWide : kNarrow;
  }

  bool operator==(const Grid&) const = default;
};

}  // namespace quarry
