#pragma once

#include <cstdint>

#include "model/architecture.h"

namespace quarry {

// SIMD kernels over one row of floats. An output may be the same array as an input.
struct RowKernels {
  // y = x / sqrt(mean(x²) + epsilon) * weight, and the gradient of x.
  void (*norm)(const float* x, const float* weight, float epsilon, int64_t size, float* y);
  void (*norm_gradient)(const float* x, const float* weight, float epsilon, const float* dy,
                        int64_t size, float* dx);

  // Turns the pairs (x[j], x[j + pairs]); a `direction` of -1 gives the gradient.
  void (*rotate)(const float* x, const float* cos, const float* sin, float direction, int64_t pairs,
                 float* y);

  // y = activation(gate) * up, and the gradients of both. A null `up` stands for ones, and has no
  // gradient.
  void (*gate)(Activation activation, const float* gate, const float* up, int64_t size, float* y);
  void (*gate_gradient)(Activation activation, const float* gate, const float* up, const float* dy,
                        int64_t size, float* d_gate, float* d_up);

  // y = the sum over `count` rows of x, which lie `stride` apart, each times its row of `taps`.
  void (*convolve)(const float* x, int64_t stride, const float* taps, int64_t count, int64_t size,
                   float* y);

  // Replaces scores by the numerators of softmax(scale * scores). Returns the denominator.
  float (*softmax)(float* scores, float scale, int64_t size);
  // gradient = scale * numerators * (gradient - expected).
  void (*softmax_gradient)(const float* numerators, float* gradient, float scale, float expected,
                           int64_t size);

  // y = x * factor.
  void (*multiply)(const float* x, float factor, int64_t size, float* y);
  float (*dot)(const float* a, const float* b, int64_t size);
  // difference = a - b. Returns the sum of its squares.
  float (*subtract)(const float* a, const float* b, int64_t size, float* difference);
  float (*largest)(const float* x, int64_t size);
  // The sum of exp(x - shift), and of exp(x - shift) * (x - other).
  void (*exp_sums)(const float* x, const float* other, float shift, int64_t size, float* sum,
                   float* weighted);
};

// For the widest instruction set that this CPU has.
const RowKernels& GetRowKernels();

}  // namespace quarry
