#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "model/minifloat.h"

// `ldmatrix` and `mma.m16n8k16`, with the layouts of NVIDIA's PTX manual.
namespace quarry::cuda {

template <bool kTransposed>
uint4 LoadMatrices(const uint16_t* own) {
  if (std::bit_cast<uintptr_t>(own) % 16 != 0) throw std::logic_error("a row is not aligned");
  const unsigned group = emulator::Lane() / 4;
  const unsigned first = emulator::Lane() % 4 * 2;
  return emulator::Exchange(~0U, own, [&](const auto& row) {
    const auto pair = [&](unsigned matrix) {
      const auto at = [&](unsigned i) -> uint32_t {
        return kTransposed ? row(8 * matrix + i)[group] : row(8 * matrix + group)[i];
      };
      return at(first) | at(first + 1) << 16;
    };
    return uint4{pair(0), pair(1), pair(2), pair(3)};
  });
}

inline void Mma(const uint4& a, uint32_t b0, uint32_t b1, float2& upper, float2& lower) {
  // For the near and the far half of the depth.
  struct Operands {
    uint32_t upper[2], lower[2], column[2];
  };
  const auto dot = [](uint32_t left, uint32_t right) {
    return DecodeBfloat(left) * DecodeBfloat(right) +
           DecodeBfloat(left >> 16) * DecodeBfloat(right >> 16);
  };
  const unsigned row = emulator::Lane() / 4 * 4;
  const unsigned column = emulator::Lane() % 4 * 8;
  emulator::Exchange(~0U, Operands{{a.x, a.z}, {a.y, a.w}, {b0, b1}}, [&](const auto& of) {
    for (unsigned part = 0; part < 4; ++part) {
      const Operands& left = of(row + part);
      const Operands& x = of(column + part);
      const Operands& y = of(column + 4 + part);
      for (int half = 0; half < 2; ++half) {
        upper = {upper.x + dot(left.upper[half], x.column[half]),
                 upper.y + dot(left.upper[half], y.column[half])};
        lower = {lower.x + dot(left.lower[half], x.column[half]),
                 lower.y + dot(left.lower[half], y.column[half])};
      }
    }
    return 0;
  });
}

}  // namespace quarry::cuda
