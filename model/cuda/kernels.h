#pragma once

#include <cstdint>

#include "model/architecture.h"

// Kernels over bf16 matrices on the device, as model/ops.h describes their operations. They know
// nothing of libtorch, so that they compile in seconds. Each is queued on the current stream, and
// sums in an order that only its shapes decide.
namespace quarry::cuda {

// Values are moved this many at a time, so widths, strides and offsets are multiples of it.
inline constexpr int kPack = 8;

struct Rows {
  uint16_t* data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t stride = 0;
};

struct Card {
  // 90 for compute capability 9.0.
  int generation;
  int64_t shared_bytes;
};
// Also makes it this thread's.
Card UseCard(int index);

// libtorch's, for this thread.
void* CurrentStream();

// Each of these writes its result to `y`. Given the result's gradient `dy`, it writes x's instead.

void Norm(const Rows& x, const float* weight, float epsilon, const Rows& dy, const Rows& y);

struct Turn {
  int64_t tokens;
  // Heads that turn, their width, and the pairs of channels that turn in each.
  int heads;
  int width;
  int pairs;
  const float* cos;
  const float* sin;
  // May be null.
  const float* norm;
  float epsilon;
};
void Rotate(const Rows& x, const Turn& turn, const Rows& dy, const Rows& y);

void Glu(const Rows& x, Activation activation, const Rows& dy, const Rows& y);

inline constexpr int kTaps = 4;
void Convolve(const Rows& x, const float* taps, int64_t tokens, const Rows& dy, const Rows& y);

// The one width of keys and values that the delta rule's kernels take, and their chunk of tokens.
inline constexpr int kDeltaWidth = 128;
inline constexpr int kChunk = 64;
// The shared memory that they need.
int64_t DeltaSharedBytes(bool backward);

struct DeltaPass {
  Rows x;
  int tokens;
  int key_heads;
  int value_heads;
  const float* rates;
  const float* biases;
  // Null unless a backward pass is to follow. For each sample, value head and chunk: the state
  // before it, and the [chunk, chunk] matrix that gives what its tokens write.
  uint16_t* states;
  uint16_t* inverses;
};
void DeltaRule(const DeltaPass& pass, const Rows& y);
// `scratch` has twice the width of `dy`.
void DeltaGradient(const DeltaPass& pass, const Rows& dy, const Rows& scratch, const Rows& dx);

}  // namespace quarry::cuda
