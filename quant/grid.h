#pragma once

#include <cstdint>

namespace quarry {

// The values that a layer's weights may take: scale * (code - zero), with one fp16 scale and one
// zero for each `group_size` consecutive inputs of a row. The group size is a multiple of 32 and
// divides the layer's inputs.
struct Grid {
  int bits = 4;
  int64_t group_size = 128;
  // The zero is 2^(bits - 1), and scales may be negative.
  bool symmetric = true;

  bool operator==(const Grid&) const = default;
};

}  // namespace quarry
