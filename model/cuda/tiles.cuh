#pragma once

#include "model/cuda/launch.cuh"
#include "model/cuda/ptx.cuh"

// Products of small bf16 matrices in shared memory, by one block of 4 x 4 warps.
namespace quarry::cuda {

inline constexpr int kWarpsAcross = 4;
inline constexpr int kTileThreads = kWarpsAcross * kWarpsAcross * kWarp;

template <int kRows, int kColumns>
struct alignas(16) Tile {
  __device__ float2 Get(int row, int column) const {
    return Widen(*reinterpret_cast<const uint32_t*>(&at[row][column]));
  }

  __device__ void Set(int row, int column, float2 pair) {
    *reinterpret_cast<uint32_t*>(&at[row][column]) = Narrow(pair.x, pair.y);
  }

  // Calls `visit(row, column)` for this thread's packs. A row's lie in one warp.
  template <typename Visit>
  __device__ static void ForEachPack(const Visit& visit) {
    constexpr int kPacks = kColumns / kPack;
#pragma unroll
    for (int first = 0; first < kRows * kPacks; first += kTileThreads) {
      visit((first + threadIdx.x) / kPacks, threadIdx.x % kPacks * kPack);
    }
  }

  __device__ uint4& PackAt(int row, int column) {
    return *reinterpret_cast<uint4*>(&at[row][column]);
  }

  __device__ void Store(uint16_t* to) {
    ForEachPack([&](int row, int column) {
      *reinterpret_cast<uint4*>(to + row * kColumns + column) = PackAt(row, column);
    });
  }

  __device__ void Load(const uint16_t* from) {
    ForEachPack([&](int row, int column) {
      PackAt(row, column) = *reinterpret_cast<const uint4*>(from + row * kColumns + column);
    });
  }

  // The padding spreads a column over all banks.
  uint16_t at[kRows][kColumns + kPack];
};

// The 16 x 16 values from (row, column) on, as the four 8 x 8 fragments that mma takes: down and
// then across. With kTransposed, they are those of the tile's transpose.
template <bool kTransposed, int kRows, int kColumns>
__device__ uint4 Fragments(const Tile<kRows, kColumns>& tile, int row, int column) {
  const int lane = threadIdx.x % kWarp;
  const int down = row + (lane & 8);
  const int across = column + (lane & 16) / 2;
  const uint16_t* own =
      kTransposed ? &tile.at[across + lane % 8][down] : &tile.at[down + lane % 8][across];
  return LoadMatrices<kTransposed>(own);
}

// An fp32 matrix that is spread over the block's registers. Each warp has a sixteenth.
template <int kRows, int kColumns>
class Sums {
 public:
  // this += a * b, aᵀ * b and a * bᵀ.
  template <int kDepth>
  __device__ Sums& Add(const Tile<kRows, kDepth>& a, const Tile<kDepth, kColumns>& b) {
    return Multiply<kDepth, false, true>(a, b);
  }
  template <int kDepth>
  __device__ Sums& AddTn(const Tile<kDepth, kRows>& a, const Tile<kDepth, kColumns>& b) {
    return Multiply<kDepth, true, true>(a, b);
  }
  template <int kDepth>
  __device__ Sums& AddNt(const Tile<kRows, kDepth>& a, const Tile<kColumns, kDepth>& b) {
    return Multiply<kDepth, false, false>(a, b);
  }

  // Calls `visit(row, column, pair)` for each of this thread's pairs of neighbours.
  template <typename Visit>
  __device__ Sums& ForEach(const Visit& visit) {
    return With(*this,
                [&](int row, int column, float2& pair, float2) { visit(row, column, pair); });
  }

  // The same, with the other's pair last.
  template <typename Visit>
  __device__ Sums& With(const Sums& other, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) visit(Row(i), Column(j), at_[i][j], other.at_[i][j]);
    }
    return *this;
  }

  // Multiplies each row by `factor(row)`.
  template <typename Factor>
  __device__ Sums& Scale(const Factor& factor) {
    return ForEach(
        [&](int row, int, float2& pair) { pair = {pair.x * factor(row), pair.y * factor(row)}; });
  }

  __device__ void Store(Tile<kRows, kColumns>& tile) {
    ForEach([&](int row, int column, float2 pair) { tile.Set(row, column, pair); });
  }

  // Adds `factor` times each row's dot product with the other's to parts[row], a part for each warp
  // across. Within a block's barriers, only this thread touches those parts.
  __device__ Sums& AddDots(const Sums& other, float factor, float (*parts)[kWarpsAcross]) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        sum += at_[i][j].x * other.at_[i][j].x + at_[i][j].y * other.at_[i][j].y;
      sum = Sum(sum, 4);
      if (threadIdx.x % 4 == 0) parts[Row(i)][threadIdx.x / kWarp % kWarpsAcross] += factor * sum;
    }
    return *this;
  }

  __device__ static Sums Of(const Tile<kRows, kColumns>& tile) {
    return Sums().ForEach([&](int row, int column, float2& pair) { pair = tile.Get(row, column); });
  }

 private:
  static constexpr int kDown = kRows / kWarpsAcross / 8;
  static constexpr int kAcross = kColumns / kWarpsAcross / 8;

  __device__ static int Top() { return threadIdx.x / kWarp / kWarpsAcross * kDown * 8; }
  __device__ static int Left() { return threadIdx.x / kWarp % kWarpsAcross * kAcross * 8; }
  __device__ static int Row(int i) { return Top() + 8 * i + threadIdx.x % kWarp / 4; }
  __device__ static int Column(int j) { return Left() + 8 * j + threadIdx.x % 4 * 2; }

  // mma takes its right operand as [columns, depth].
  template <int kDepth, bool kTransposeA, bool kTransposeB, typename A, typename B>
  __device__ Sums& Multiply(const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      uint4 left[kDown / 2];
#pragma unroll
      for (int i = 0; i < kDown; i += 2) left[i / 2] = Fragments<kTransposeA>(a, Top() + 8 * i, k);
#pragma unroll
      for (int j = 0; j < kAcross; j += 2) {
        const uint4 right = Fragments<kTransposeB>(b, Left() + 8 * j, k);
#pragma unroll
        for (int i = 0; i < kDown; i += 2) {
          Mma(left[i / 2], right.x, right.z, at_[i][j], at_[i + 1][j]);
          Mma(left[i / 2], right.y, right.w, at_[i][j + 1], at_[i + 1][j + 1]);
        }
      }
    }
    return *this;
  }

  float2 at_[kDown][kAcross] = {};
};

}  // namespace quarry::cuda
