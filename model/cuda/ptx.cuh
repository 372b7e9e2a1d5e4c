#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// The instructions that CUDA C++ has no function for. A whole warp calls each.
namespace quarry::cuda {

// Four 8 x 8 matrices from shared memory. Each lane names one of their rows.
template <bool kTransposed>
__device__ uint4 LoadMatrices(const uint16_t* own) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(own));
  uint4 r;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(address)
                 : "memory");
  }
  return r;
}

// [16, 16] times [16, 8] in bf16, added to the upper and lower eight rows.
__device__ inline void Mma(const uint4& a, uint32_t b0, uint32_t b1, float2& upper, float2& lower) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
      "{%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

}  // namespace quarry::cuda
