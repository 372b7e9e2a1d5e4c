#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <new>
#include <stdexcept>
#include <string>

#include "model/cuda/kernels.h"

// What all kernels are made of.
namespace quarry::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;

inline void Check(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

constexpr int64_t Cover(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Shape {
  dim3 blocks;
  int threads = kThreads;
  int shared_bytes = 0;
};

// With at least so many threads in all.
inline Shape Threads(int64_t count) { return {static_cast<unsigned>(Cover(count, kThreads))}; }

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const Shape& shape, const Arguments&... arguments) {
  if (shape.shared_bytes > 0) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes));
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(CurrentStream())};
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The launch's `shared_bytes`.
template <typename T>
__device__ T& SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline uint32_t Narrow(float low, float high) {
  const __nv_bfloat162_raw both = __floats2bfloat162_rn(low, high);
  return both.x | uint32_t{both.y} << 16;
}

__device__ inline float2 Widen(uint32_t both) {
  return {__uint_as_float(both << 16), __uint_as_float(both & 0xFFFF0000)};
}

// kPack values in registers.
struct Pack {
  __device__ Pack() : at{} {}

  __device__ explicit Pack(const uint4& bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    for (int i = 0; i < kPack / 2; ++i) {
      at[2 * i] = Widen(words[i]).x;
      at[2 * i + 1] = Widen(words[i]).y;
    }
  }

  __device__ explicit Pack(const uint16_t* from) : Pack(*reinterpret_cast<const uint4*>(from)) {}

  __device__ explicit Pack(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0];
    const float4 b = reinterpret_cast<const float4*>(from)[1];
    const float all[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    for (int i = 0; i < kPack; ++i) at[i] = all[i];
  }

  __device__ void Store(uint16_t* to) const {
    *reinterpret_cast<uint4*>(to) = {Narrow(at[0], at[1]), Narrow(at[2], at[3]),
                                     Narrow(at[4], at[5]), Narrow(at[6], at[7])};
  }

  __device__ void Store(float* to) const {
    reinterpret_cast<float4*>(to)[0] = {at[0], at[1], at[2], at[3]};
    reinterpret_cast<float4*>(to)[1] = {at[4], at[5], at[6], at[7]};
  }

  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }

  float at[kPack];
};

// The pack of `value(i)`.
template <typename Value>
__device__ Pack Each(const Value& value) {
  Pack result;
#pragma unroll
  for (int i = 0; i < kPack; ++i) result[i] = value(i);
  return result;
}

__device__ inline Pack operator+(const Pack& a, const Pack& b) {
  return Each([&](int i) { return a[i] + b[i]; });
}
__device__ inline Pack operator-(const Pack& a, const Pack& b) {
  return Each([&](int i) { return a[i] - b[i]; });
}
__device__ inline Pack operator*(const Pack& a, const Pack& b) {
  return Each([&](int i) { return a[i] * b[i]; });
}
__device__ inline Pack operator*(const Pack& a, float b) {
  return Each([&](int i) { return a[i] * b; });
}

__device__ inline float Dot(const Pack& a, const Pack& b) {
  float sum = 0;
  for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
  return sum;
}

__device__ inline uint16_t* At(const Rows& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.stride + column;
}

// Combines a value over a team of neighbouring threads, and gives all of them the result. A team is
// a power of two within a warp, or a whole block of kThreads.
template <typename Combine>
__device__ float Reduce(float value, int team, const Combine& combine) {
  const int lanes = min(team, kWarp);
  const unsigned mask = 0xFFFFFFFF >> (kWarp - lanes) << (threadIdx.x % kWarp & -lanes);
  for (int gap = lanes / 2; gap > 0; gap /= 2)
    value = combine(value, __shfl_xor_sync(mask, value, gap));
  if (team <= kWarp) return value;
  __shared__ float warps[kThreads / kWarp];
  __syncthreads();
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warps[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value = combine(value, warps[warp]);
  return value;
}

__device__ inline float Sum(float value, int team) {
  return Reduce(value, team, [](float a, float b) { return a + b; });
}

__device__ inline float Largest(float value, int team) {
  return Reduce(value, team, [](float a, float b) { return fmaxf(a, b); });
}

// The team for a run of values.
constexpr int TeamFor(int64_t width) {
  if (width >= kThreads * kPack / 2) return kThreads;
  int team = 1;
  while (team < kWarp && team * kPack < width) team *= 2;
  return team;
}

// A thread's team among all of a launch, and its packs in the team's run of values.
struct Member {
  __device__ explicit Member(int threads) {
    size = threads;
    team = ThreadIndex() >> (__ffs(size) - 1);
    first = (threadIdx.x & (size - 1)) * kPack;
  }

  template <typename Visit>
  __device__ void ForEachPack(int width, const Visit& visit) const {
    for (int column = first; column < width; column += size * kPack) visit(column);
  }

  int size;
  int64_t team;
  int first;
};

__device__ inline float Sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80))); }

}  // namespace quarry::cuda
