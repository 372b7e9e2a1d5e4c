#pragma once

// Marks a function that CUDA kernels may call too.
#ifdef __CUDACC__
#define QUARRY_ANY_DEVICE __host__ __device__
#else
#define QUARRY_ANY_DEVICE
#endif
