#include "model/cpu/kernels.h"

#include <cmath>
#include <numbers>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "model/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quarry::HWY_NAMESPACE {
namespace {

constexpr float kLowest = -1e30F;

// To a relative error of 3e-7, in half the instructions of Highway's own. Small results become zero
// early: their products would be subnormal, and those are very slow.
HWY_INLINE Vec Exp(Vec x) {
  const Vec limit = Splat(72);
  const Vec power = hn::Min(hn::Mul(x, Splat(std::numbers::log2e_v<float>)), limit);
  const Vec whole = hn::Round(power);
  const Vec rest = hn::Sub(power, whole);
  Vec value = Splat(1.3264727e-3F);
  value = hn::MulAdd(value, rest, Splat(9.6715129e-3F));
  value = hn::MulAdd(value, rest, Splat(5.5507336e-2F));
  value = hn::MulAdd(value, rest, Splat(2.4022242e-1F));
  value = hn::MulAdd(value, rest, Splat(6.9314698e-1F));
  value = hn::MulAdd(value, rest, Splat(1));
  const hn::RebindToSigned<Floats> ints;
  const auto exponent = hn::ShiftLeft<23>(hn::ConvertInRangeTo(ints, whole));
  value = hn::BitCast(Floats(), hn::Add(hn::BitCast(ints, value), exponent));
  // Adding x - x keeps a NaN.
  return hn::IfThenZeroElse(hn::Lt(power, hn::Neg(limit)), hn::Add(value, hn::Sub(x, x)));
}

HWY_INLINE Vec Sigmoid(Vec x) { return hn::Div(Splat(1), hn::Add(Splat(1), Exp(hn::Neg(x)))); }

float Dot(const float* a, const float* b, int64_t size) {
  Vec sum = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR { sum = hn::MulAdd(at.Load(a), at.Load(b), sum); });
  return Sum(sum);
}

float InverseRms(const float* x, float epsilon, int64_t size) {
  return 1 / std::sqrt(Dot(x, x, size) / static_cast<float>(size) + epsilon);
}

void Norm(const float* x, const float* weight, float epsilon, int64_t size, float* y) {
  const Vec r = Splat(InverseRms(x, epsilon, size));
  Walk(size,
       [&](auto at) HWY_ATTR { at.Store(hn::Mul(hn::Mul(at.Load(x), r), at.Load(weight)), y); });
}

void NormGradient(const float* x, const float* weight, float epsilon, const float* dy, int64_t size,
                  float* dx) {
  const float r = InverseRms(x, epsilon, size);
  Vec sum = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR {
    sum = hn::MulAdd(hn::Mul(at.Load(dy), at.Load(weight)), at.Load(x), sum);
  });
  const Vec along = Splat(Sum(sum) * r * r / static_cast<float>(size));
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec scaled = hn::Mul(at.Load(dy), at.Load(weight));
    at.Store(hn::Mul(hn::NegMulAdd(at.Load(x), along, scaled), Splat(r)), dx);
  });
}

void Rotate(const float* x, const float* cos, const float* sin, float direction, int64_t pairs,
            float* y) {
  Walk(pairs, [&](auto at) HWY_ATTR {
    const Vec a = at.Load(x);
    const Vec b = at.Load(x + pairs);
    const Vec c = at.Load(cos);
    const Vec s = hn::Mul(at.Load(sin), Splat(direction));
    at.Store(hn::NegMulAdd(b, s, hn::Mul(a, c)), y);
    at.Store(hn::MulAdd(a, s, hn::Mul(b, c)), y + pairs);
  });
}

struct Activated {
  Vec value;
  Vec slope;
};

// GELU, in its tanh form, is x * sigmoid(a cubic of x).
HWY_INLINE Activated Activate(Activation activation, Vec x) {
  constexpr float kLinear = 1.5957691F;
  constexpr float kCubic = kLinear * 0.044715F;
  const bool gelu = activation == Activation::kGelu;
  const Vec square = hn::Mul(x, x);
  const Vec sigmoid =
      Sigmoid(gelu ? hn::Mul(x, hn::MulAdd(square, Splat(kCubic), Splat(kLinear))) : x);
  Vec rest = hn::Sub(Splat(1), sigmoid);
  if (activation == Activation::kSigmoid) return {sigmoid, hn::Mul(sigmoid, rest)};
  if (gelu) rest = hn::Mul(rest, hn::MulAdd(square, Splat(3 * kCubic), Splat(kLinear)));
  const Vec value = hn::Mul(x, sigmoid);
  return {value, hn::MulAdd(value, rest, sigmoid)};
}

HWY_FLATTEN void Gate(Activation activation, const float* gate, const float* up, int64_t size,
                      float* y) {
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec value = Activate(activation, at.Load(gate)).value;
    at.Store(up != nullptr ? hn::Mul(value, at.Load(up)) : value, y);
  });
}

HWY_FLATTEN void GateGradient(Activation activation, const float* gate, const float* up,
                              const float* dy, int64_t size, float* d_gate, float* d_up) {
  Walk(size, [&](auto at) HWY_ATTR {
    const auto [value, slope] = Activate(activation, at.Load(gate));
    const Vec gradient = at.Load(dy);
    at.Store(hn::Mul(up != nullptr ? hn::Mul(gradient, at.Load(up)) : gradient, slope), d_gate);
    if (up != nullptr) at.Store(hn::Mul(gradient, value), d_up);
  });
}

void Convolve(const float* x, int64_t stride, const float* taps, int64_t count, int64_t size,
              float* y) {
  Walk(size, [&](auto at) HWY_ATTR {
    Vec sum = Splat(0);
    for (int64_t i = 0; i < count; ++i) {
      sum = hn::MulAdd(at.Load(x + i * stride), at.Load(taps + i * size), sum);
    }
    at.Store(sum, y);
  });
}

float RowLargest(const float* x, int64_t size) {
  Vec top = Splat(kLowest);
  Walk(size, [&](auto at) HWY_ATTR { top = hn::Max(top, at.Load(x, kLowest)); });
  return Largest(top);
}

float Softmax(float* scores, float scale, int64_t size) {
  const float shift = scale * RowLargest(scores, size);
  Vec sum = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec e = Exp(hn::MulSub(at.Load(scores, kLowest), Splat(scale), Splat(shift)));
    sum = hn::Add(sum, e);
    at.Store(e, scores);
  });
  return Sum(sum);
}

void SoftmaxGradient(const float* numerators, float* gradient, float scale, float expected,
                     int64_t size) {
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec excess = hn::MulSub(at.Load(gradient), Splat(scale), Splat(scale * expected));
    at.Store(hn::Mul(at.Load(numerators), excess), gradient);
  });
}

void Multiply(const float* x, float factor, int64_t size, float* y) {
  Walk(size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(x), Splat(factor)), y); });
}

float Subtract(const float* a, const float* b, int64_t size, float* difference) {
  Vec sum = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec d = hn::Sub(at.Load(a), at.Load(b));
    sum = hn::MulAdd(d, d, sum);
    at.Store(d, difference);
  });
  return Sum(sum);
}

void ExpSums(const float* x, const float* other, float shift, int64_t size, float* sum,
             float* weighted) {
  Vec plain = Splat(0);
  Vec with_gap = Splat(0);
  Walk(size, [&](auto at) HWY_ATTR {
    const Vec value = at.Load(x, kLowest);
    const Vec e = Exp(hn::Sub(value, Splat(shift)));
    plain = hn::Add(plain, e);
    with_gap = hn::MulAdd(e, hn::Sub(value, at.Load(other)), with_gap);
  });
  *sum = Sum(plain);
  *weighted = Sum(with_gap);
}

}  // namespace

const RowKernels* RowKernelTable() {
  static constexpr RowKernels kTable = {Norm,         NormGradient, Rotate,   Gate,
                                        GateGradient, Convolve,     Softmax,  SoftmaxGradient,
                                        Multiply,     Dot,          Subtract, RowLargest,
                                        ExpSums};
  return &kTable;
}

}  // namespace quarry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quarry {

HWY_EXPORT(RowKernelTable);

const RowKernels& GetRowKernels() { return *HWY_DYNAMIC_DISPATCH(RowKernelTable)(); }

}  // namespace quarry
#endif
