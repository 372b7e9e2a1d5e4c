// Makes the operands of FP8 products.

#include <cuda_fp8.h>

#include "model/cuda/launch.cuh"
#include "quant/cuda/kernels.h"

namespace quarry::cuda {
namespace {

__global__ void FindRowPeaks(Rows x, float* peaks, int team) {
  const Member member(team);
  if (member.team >= x.rows) return;
  float peak = 0;
  member.ForEachPack(x.width, [&](int at) {
    const Pack pack(At(x, member.team, at));
    for (int i = 0; i < kPack; ++i) peak = fmaxf(peak, fabsf(pack[i]));
  });
  peak = Largest(peak, team);
  if (member.first == 0) peaks[member.team] = peak;
}

__global__ void FindStep(const float* peaks, int64_t count, float factor, float* step) {
  float peak = 1e-20F;
#pragma unroll 16
  for (int64_t i = threadIdx.x; i < count; i += kThreads) peak = fmaxf(peak, peaks[i]);
  peak = Largest(peak, kThreads);
  if (threadIdx.x == 0) *step = peak * factor;
}

__device__ uint32_t FourBytes(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

// A thread takes a square of kPack x kPack, and a warp eight squares across and four down, so that
// both of its results fill whole sectors of memory.
constexpr int kSquaresAcross = 8;
constexpr int kSquaresDown = kThreads / kSquaresAcross;

__global__ void ConvertSquares(Rows x, const float* peaks, const float* step, uint8_t* bytes,
                               uint8_t* transposed) {
  const int64_t left =
      (int64_t{blockIdx.x} * kSquaresAcross + threadIdx.x % kSquaresAcross) * kPack;
  const int64_t top = (int64_t{blockIdx.y} * kSquaresDown + threadIdx.x / kSquaresAcross) * kPack;
  if (left >= x.width || top >= x.rows) return;
  const float factor = 1 / *step;
  const Pack own_peaks(peaks + top);
  Pack rows[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    rows[i] = Pack(At(x, top + i, left)) * (own_peaks[i] < 0 ? 0 : factor);
  const auto store = [](uint8_t* to, const Pack& p) {
    *reinterpret_cast<uint2*>(to) = {FourBytes(p[0], p[1], p[2], p[3]),
                                     FourBytes(p[4], p[5], p[6], p[7])};
  };
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (bytes != nullptr) store(bytes + (top + i) * x.width + left, rows[i]);
    if (transposed != nullptr)
      store(transposed + (left + i) * x.rows + top, Each([&](int j) { return rows[j][i]; }));
  }
}

__global__ void PlacePacks(Rows x, const int64_t* rows, Rows y) {
  const int64_t row = ThreadIndex() / (x.width / kPack);
  const int64_t at = ThreadIndex() % (x.width / kPack) * kPack;
  if (row < x.rows) Pack(At(x, row, at)).Store(At(y, rows[row], at));
}

}  // namespace

void FindPeaks(const Rows& x, float* peaks) {
  const int team = TeamFor(x.width);
  Launch(FindRowPeaks, Threads(x.rows * team), x, peaks, team);
}

void ChooseStep(const float* peaks, int64_t count, float room, float* step) {
  Launch(FindStep, Threads(kThreads), peaks, count, room / kE4M3.largest, step);
}

void ToFp8(const Rows& x, const float* peaks, const float* step, uint8_t* bytes,
           uint8_t* transposed) {
  const dim3 blocks(Cover(x.width, kSquaresAcross * kPack), Cover(x.rows, kSquaresDown * kPack));
  Launch(ConvertSquares, {blocks}, x, peaks, step, bytes, transposed);
}

void PlaceRows(const Rows& x, const int64_t* rows, const Rows& y) {
  Launch(PlacePacks, Threads(x.rows * x.width / kPack), x, rows, y);
}

}  // namespace quarry::cuda
