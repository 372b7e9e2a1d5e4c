#pragma once

// As much of CUDA C++ as the kernels use, so that a host compiler can build them and a CPU run
// them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "tests/emulator/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
using emulator::blockDim;
using emulator::blockIdx;
using emulator::dim3;
using emulator::gridDim;
using emulator::threadIdx;

template <typename A, typename B>
auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __ffs __builtin_ffs
#define __float_as_uint std::bit_cast<uint32_t>
#define __uint_as_float std::bit_cast<float, uint32_t>
#define __syncthreads emulator::MeetBlock

// Threads take turns only where they meet.
inline void atomicMin(unsigned long long* least, unsigned long long own) {
  *least = std::min(*least, own);
}

inline float __shfl_sync(unsigned mask, float value, unsigned from, unsigned width = 32) {
  const unsigned lane = emulator::Lane() / width * width + from % width;
  return emulator::Exchange(mask, value, [&](const auto& of) { return of(lane); });
}
inline float __shfl_xor_sync(unsigned mask, float value, unsigned gap) {
  return __shfl_sync(mask, value, emulator::Lane() ^ gap);
}
inline float __shfl_up_sync(unsigned mask, float value, unsigned gap) {
  return __shfl_sync(mask, value, emulator::Lane() - (emulator::Lane() >= gap ? gap : 0));
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorInvalidConfiguration };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaDeviceProp {
  int major = 9;
  int minor = 0;
  size_t sharedMemPerBlockOptin = emulator::kSharedBytes;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid configuration"; }
inline cudaError_t cudaSetDevice(int /*index*/) { return cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int /*index*/) {
  *card = {};
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel /*kernel*/, cudaFuncAttribute /*attribute*/, size_t bytes) {
  return bytes <= emulator::kSharedBytes ? cudaSuccess : cudaErrorInvalidConfiguration;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const dim3 blocks = config->gridDim;
  if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535) return cudaErrorInvalidConfiguration;
  emulator::Run(blocks, config->blockDim.x, config->dynamicSmemBytes,
                [&] { kernel(arguments...); });
  return cudaSuccess;
}
