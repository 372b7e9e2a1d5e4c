// The operations that take each token by itself, or with a few before it.

#include "model/cuda/launch.cuh"

namespace quarry::cuda {
namespace {

struct Activated {
  float value;
  float slope;
};

__device__ Activated Activate(Activation activation, float x) {
  if (activation == Activation::kGelu) {
    // Its tanh form, as a sigmoid.
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float s = Sigmoid(x * (kLinear + kCubic * x * x));
    return {x * s, s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x)};
  }
  const float s = Sigmoid(x);
  if (activation == Activation::kSigmoid) return {s, s * (1 - s)};
  return {x * s, s + x * s * (1 - s)};
}

__device__ float InverseRms(const Member& member, const uint16_t* x, int width, float epsilon) {
  float squares = 0;
  member.ForEachPack(width, [&](int at) { squares += Dot(Pack(x + at), Pack(x + at)); });
  return rsqrtf(Sum(squares, member.size) / width + epsilon);
}

// `slope(column)` gives the gradient of the norm's output.
template <typename Slope>
__device__ void NormGradient(const Member& member, const uint16_t* x, const float* weight,
                             int width, float epsilon, const Slope& slope, uint16_t* dx) {
  float squares = 0;
  float along = 0;
  member.ForEachPack(width, [&](int at) {
    const Pack own(x + at);
    squares += Dot(own, own);
    along += Dot(own, slope(at) * Pack(weight + at));
  });
  const float inverse = rsqrtf(Sum(squares, member.size) / width + epsilon);
  const float back = Sum(along, member.size) / width * inverse * inverse;
  member.ForEachPack(width, [&](int at) {
    ((slope(at) * Pack(weight + at) - Pack(x + at) * back) * inverse).Store(dx + at);
  });
}

__global__ void NormRows(Rows x, const float* weight, float epsilon, Rows dy, Rows y, int team) {
  const Member member(team);
  if (member.team >= x.rows) return;
  const uint16_t* in = At(x, member.team, 0);
  uint16_t* out = At(y, member.team, 0);
  if (dy.data != nullptr) {
    const auto slope = [&](int at) { return Pack(At(dy, member.team, at)); };
    NormGradient(member, in, weight, x.width, epsilon, slope, out);
    return;
  }
  const float inverse = InverseRms(member, in, x.width, epsilon);
  member.ForEachPack(
      x.width, [&](int at) { (Pack(in + at) * inverse * Pack(weight + at)).Store(out + at); });
}

// A team for each head of each row.
__global__ void RotateHeads(Rows x, Turn turn, Rows dy, Rows y, int team) {
  const Member member(team);
  const unsigned heads = static_cast<unsigned>(x.width) / turn.width;
  const unsigned row = static_cast<unsigned>(member.team) / heads;
  const int head = static_cast<unsigned>(member.team) % heads;
  if (row >= x.rows) return;
  const bool backward = dy.data != nullptr;
  const uint16_t* in = At(backward ? dy : x, row, head * turn.width);
  uint16_t* out = At(y, row, head * turn.width);
  if (head >= turn.heads) {
    member.ForEachPack(turn.width, [&](int at) { Pack(in + at).Store(out + at); });
    return;
  }

  const float* norm = turn.norm == nullptr ? nullptr : turn.norm + head * turn.width;
  const bool normalize = norm != nullptr && !backward;
  const float inverse = normalize ? InverseRms(member, in, turn.width, turn.epsilon) : 1;
  const auto load = [&](int at) {
    return normalize ? Pack(in + at) * inverse * Pack(norm + at) : Pack(in + at);
  };
  const int64_t angles = int64_t{row % static_cast<unsigned>(turn.tokens)} * turn.pairs;
  const auto turned = [&](int at) {
    if (at >= 2 * turn.pairs) return load(at);
    const bool second = at >= turn.pairs;
    const int pair = second ? at - turn.pairs : at;
    const Pack other = load(second ? pair : at + turn.pairs) * (second == backward ? -1 : 1);
    return load(at) * Pack(turn.cos + angles + pair) + other * Pack(turn.sin + angles + pair);
  };
  if (norm != nullptr && backward) {
    NormGradient(member, At(x, row, head * turn.width), norm, turn.width, turn.epsilon, turned,
                 out);
  } else {
    member.ForEachPack(turn.width, [&](int at) { turned(at).Store(out + at); });
  }
}

__global__ void GatePacks(Rows x, Activation activation, Rows dy, Rows y) {
  const int64_t half = x.width / 2;
  const int64_t row = ThreadIndex() / (half / kPack);
  const int64_t at = ThreadIndex() % (half / kPack) * kPack;
  if (row >= x.rows) return;
  const Pack gate(At(x, row, at));
  const Pack up(At(x, row, half + at));
  const Pack value = Each([&](int i) { return Activate(activation, gate[i]).value; });
  if (dy.data == nullptr) return (value * up).Store(At(y, row, at));
  const Pack slope(At(dy, row, at));
  (Each([&](int i) { return Activate(activation, gate[i]).slope; }) * up * slope)
      .Store(At(y, row, at));
  (value * slope).Store(At(y, row, half + at));
}

// Tokens that one thread convolves.
constexpr int kRun = 32;

// The last kTaps packs, the oldest first.
struct Window {
  __device__ void Push(const Pack& pack) {
    for (int i = 0; i + 1 < kTaps; ++i) at[i] = at[i + 1];
    at[kTaps - 1] = pack;
  }

  Pack at[kTaps];
};

template <bool kBackward>
__global__ void ConvolveRuns(Rows x, const float* all_taps, int tokens, Rows dy, Rows y) {
  const int64_t run = ThreadIndex() / (x.width / kPack);
  const int64_t at = ThreadIndex() % (x.width / kPack) * kPack;
  const int64_t start = run / Cover(tokens, kRun) * tokens;
  const int first = run % Cover(tokens, kRun) * kRun;
  if (start >= x.rows) return;
  const auto load = [&](const Rows& matrix, int token) {
    return token >= 0 && token < tokens ? Pack(At(matrix, start + token, at)) : Pack();
  };

  Pack taps[kTaps];
  Window seen;
  Window slopes;
  for (int i = 0; i < kTaps; ++i) taps[i] = Pack(all_taps + i * x.width + at);
  for (int token = first - kTaps + 1; token < first; ++token) seen.Push(load(x, token));
  // A token's gradient is whole once the last that sees it has been passed.
  constexpr int kLag = kBackward ? kTaps - 1 : 0;
#pragma unroll 4
  for (int token = first; token < first + kRun + kLag; ++token) {
    seen.Push(load(x, token));
    Pack sum;
    for (int i = 0; i < kTaps; ++i) sum = sum + taps[i] * seen.at[i];
    Pack result;
    if constexpr (kBackward) {
      slopes.Push(load(dy, token) *
                  Each([&](int i) { return Activate(Activation::kSilu, sum[i]).slope; }));
      for (int i = 0; i < kTaps; ++i) result = result + taps[i] * slopes.at[kTaps - 1 - i];
    } else {
      result = Each([&](int i) { return Activate(Activation::kSilu, sum[i]).value; });
    }
    if (token - kLag >= first && token - kLag < tokens)
      result.Store(At(y, start + token - kLag, at));
  }
}

}  // namespace

Card UseCard(int index) {
  cudaDeviceProp card{};
  Check(cudaSetDevice(index));
  Check(cudaGetDeviceProperties(&card, index));
  return {10 * card.major + card.minor, static_cast<int64_t>(card.sharedMemPerBlockOptin)};
}

void Norm(const Rows& x, const float* weight, float epsilon, const Rows& dy, const Rows& y) {
  const int team = TeamFor(x.width);
  Launch(NormRows, Threads(x.rows * team), x, weight, epsilon, dy, y, team);
}

void Rotate(const Rows& x, const Turn& turn, const Rows& dy, const Rows& y) {
  const int team = TeamFor(turn.width);
  Launch(RotateHeads, Threads(x.rows * x.width / turn.width * team), x, turn, dy, y, team);
}

void Glu(const Rows& x, Activation activation, const Rows& dy, const Rows& y) {
  Launch(GatePacks, Threads(x.rows * x.width / 2 / kPack), x, activation, dy, y);
}

void Convolve(const Rows& x, const float* taps, int64_t tokens, const Rows& dy, const Rows& y) {
  Launch(dy.data == nullptr ? ConvolveRuns<false> : ConvolveRuns<true>,
         Threads(x.rows / tokens * Cover(tokens, kRun) * x.width / kPack), x, taps,
         static_cast<int>(tokens), dy, y);
}

}  // namespace quarry::cuda
