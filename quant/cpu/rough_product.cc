#include "quant/cpu/rough_product.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/cpu/rough_product.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Each lane holds a pair of bytes, or the sum of their products.
using Shorts = hn::ScalableTag<int16_t>;
using Ints = hn::Repartition<int32_t, Shorts>;
using Sums = hn::Vec<Shorts>;
constexpr int64_t kLanes = hn::MaxLanes(Shorts());

// What the registers hold of the result.
constexpr int64_t kRows = 6;
constexpr int64_t kPanel = 2 * kLanes;
// Pairs in a 16-bit sum, and in the share of the right operand that the second cache holds.
constexpr int64_t kRun = 64;
constexpr int64_t kPairs = 4 * kRun;
// A run of a panel begins with a line that cancels the left operand's offset, modulo 2^16.
constexpr int64_t kRunSize = (kRun + 1) * kPanel;
constexpr int64_t kPanelSize = kPairs / kRun * kRunSize;

HWY_INLINE Sums Times(hn::Vec<Ints> left, Sums right) {
  return hn::SatWidenMulPairwiseAdd(Shorts(), hn::BitCast(hn::Repartition<uint8_t, Shorts>(), left),
                                    hn::BitCast(hn::Repartition<int8_t, Shorts>(), right));
}

HWY_INLINE void AddTo(Sums own, int32_t* sums) {
  hn::StoreU(hn::Add(hn::LoadU(Ints(), sums), hn::PromoteLowerTo(Ints(), own)), Ints(), sums);
  sums += kLanes / 2;
  hn::StoreU(hn::Add(hn::LoadU(Ints(), sums), hn::PromoteUpperTo(Ints(), own)), Ints(), sums);
}

// `left` has each pair twice, so that loading it fills a vector.
template <int64_t kRowStride, int64_t kPairStride>
HWY_NOINLINE void MultiplyRun(const int32_t* left, const int16_t* run, int32_t* sums,
                              int64_t stride) {
  Sums own[kRows][2];
  HWY_UNROLL(6)
  for (auto& row : own) {
    row[0] = hn::Load(Shorts(), run);
    row[1] = hn::Load(Shorts(), run + kLanes);
  }
  for (int64_t k = 0; k < kRun; ++k, left += kPairStride) {
    run += kPanel;
    const Sums first = hn::Load(Shorts(), run);
    const Sums second = hn::Load(Shorts(), run + kLanes);
    HWY_UNROLL(6)
    for (int i = 0; i < kRows; ++i) {
      const auto pair = hn::Set(Ints(), left[i * kRowStride]);
      own[i][0] = hn::Add(own[i][0], Times(pair, first));
      own[i][1] = hn::Add(own[i][1], Times(pair, second));
#if HWY_TARGET <= HWY_SSE2
      // Or GCC takes all products before any sum, and runs out of registers.
      asm volatile("" : "+v"(own[i][0].raw), "+v"(own[i][1].raw));
#endif
    }
  }
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i) {
    AddTo(own[i][0], sums + i * stride);
    AddTo(own[i][1], sums + i * stride + kLanes);
  }
}

// `depth` rows from `first` on, and zeros to the end of a run.
void PackRight(const RoughProduct& p, int64_t first, int64_t depth, int16_t* panels) {
  const hn::Rebind<uint8_t, Shorts> bytes;
  const auto offset = hn::BitCast(Ints(), hn::Set(hn::Repartition<uint8_t, Shorts>(), 128));
  for (int64_t start = 0; start < depth; start += 2 * kRun) {
    for (int64_t column = 0; column < hwy::DivCeil(p.columns, kPanel) * kPanel; column += kLanes) {
      int16_t* run =
          panels + column / kPanel * kPanelSize + start / (2 * kRun) * kRunSize + column % kPanel;
      const auto line = [&](int64_t row) HWY_ATTR {
        if (row >= depth || column >= p.columns) return hn::Zero(Shorts());
        const auto* from =
            reinterpret_cast<const uint8_t*>(p.right) + (first + row) * p.right_stride + column;
        return hn::PromoteTo(Shorts(), column + kLanes <= p.columns
                                           ? hn::LoadU(bytes, from)
                                           : hn::LoadN(bytes, from, p.columns - column));
      };
      Sums cancel = hn::Zero(Shorts());
      for (int64_t k = 0; k < kRun; ++k) {
        const Sums pairs = hn::Or(line(start + 2 * k), hn::ShiftLeft<8>(line(start + 2 * k + 1)));
        hn::Store(pairs, Shorts(), run + (k + 1) * kPanel);
        cancel = hn::Sub(cancel, Times(offset, pairs));
      }
      hn::Store(cancel, Shorts(), run);
    }
  }
}

// As [kPairs, kRoughRows] or its transpose, whichever needs no transposing. What lies past the end
// meets zeros, or lands in the padding.
void PackLeft(const RoughProduct& p, int64_t row, int64_t first, int64_t depth,
              uint32_t* __restrict packed) {
  const int64_t rows = std::min(kRoughRows, p.rows - row);
  const auto twice = [](uint32_t low, uint32_t high) { return (low | high << 8) * 0x10001U; };
  if (p.transposed) {
    for (int64_t k = 0; k < depth; k += 2, packed += kRoughRows) {
      const uint8_t* low = p.left + (first + k) * p.left_stride + row;
      const uint8_t* high = k + 1 < depth ? low + p.left_stride : low;
      for (int64_t i = 0; i < rows; ++i) packed[i] = twice(low[i], high[i]);
    }
    return;
  }
  for (int64_t i = 0; i < rows; ++i, packed += kPairs) {
    const uint8_t* from = p.left + (row + i) * p.left_stride + first;
    for (int64_t k = 0; k < depth / 2; ++k) packed[k] = twice(from[2 * k], from[2 * k + 1]);
    if (depth % 2 != 0) packed[depth / 2] = twice(from[depth - 1], 0);
  }
}

}  // namespace

void MultiplyInRuns(const RoughProduct& p) {
  thread_local hwy::AlignedVector<int16_t> right;
  thread_local hwy::AlignedVector<int32_t> left(kPairs * kRoughRows);
  right.resize(std::max<size_t>(right.size(), (p.columns / kPanel + 1) * kPanelSize));
  const auto multiply = p.transposed ? MultiplyRun<1, kRoughRows> : MultiplyRun<kPairs, 1>;

  for (int64_t first = 0; first < p.depth; first += 2 * kPairs) {
    const int64_t depth = std::min(2 * kPairs, p.depth - first);
    PackRight(p, first, depth, right.data());
    for (int64_t row = 0; row < p.rows; row += kRoughRows) {
      PackLeft(p, row, first, depth, reinterpret_cast<uint32_t*>(left.data()));
      int32_t* sums = p.sums + row * p.sums_stride;
      if (first == 0) std::fill_n(sums, kRoughRows * p.sums_stride, 0);
      for (int64_t i = 0; i < std::min(kRoughRows, p.rows - row); i += kRows) {
        for (int64_t column = 0; column < p.columns; column += kPanel) {
          for (int64_t pair = 0; 2 * pair < depth; pair += kRun) {
            multiply(&left[p.transposed ? pair * kRoughRows + i : i * kPairs + pair],
                     &right[column / kPanel * kPanelSize + pair / kRun * kRunSize],
                     sums + i * p.sums_stride + column, p.sums_stride);
          }
        }
      }
    }
  }
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(MultiplyInRuns);

void MultiplyRoughly(const RoughProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyInRuns)(product); }

}  // namespace quarry
#endif
