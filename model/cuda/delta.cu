// The chunked delta rule, with the formulas and letters of model/cpu/delta.cc. A block takes one
// value head of one sample through all its chunks, with the state in its registers.

#include "model/cuda/tiles.cuh"

namespace quarry::cuda {
namespace {

constexpr int kWidth = kDeltaWidth;
// Threads that share a row of a head.
constexpr int kRowTeam = kWidth / kPack;

using TokenTile = Tile<kChunk, kWidth>;
using PairTile = Tile<kChunk, kChunk>;
using StateTile = Tile<kWidth, kWidth>;
using TokenSums = Sums<kChunk, kWidth>;
using PairSums = Sums<kChunk, kChunk>;
using StateSums = Sums<kWidth, kWidth>;

// What both passes hold of a chunk. Tokens past the sample's end are zeros, and change nothing.
struct Chunk {
  // Γ[t, s], which is zero above the diagonal, times a pair of values.
  __device__ float2 Decayed(int t, int s, float2 pair) const {
    const auto decay = [&](int from) { return from <= t ? __expf(sums[t] - sums[from]) : 0; };
    return {pair.x * decay(s), pair.y * decay(s + 1)};
  }

  // The same without the diagonal.
  __device__ float2 DecayedBelow(int t, int s, float2 pair) const {
    return Decayed(t, s, {s < t ? pair.x : 0, s + 1 < t ? pair.y : 0});
  }

  // R, with V in `values`.
  __device__ TokenSums Lacks() const {
    return TokenSums().Add(keys, state).ForEach([&](int t, int column, float2& pair) {
      const float2 value = values.Get(t, column);
      pair = {value.x - since_start[t] * pair.x, value.y - since_start[t] * pair.y};
    });
  }

  __device__ void FindReads() {
    PairSums().AddNt(queries, keys).ForEach([&](int t, int s, float2 pair) {
      reads.Set(t, s, Decayed(t, s, pair));
    });
  }

  TokenTile queries;
  TokenTile keys;
  TokenTile values;
  TokenTile writes;
  StateTile state;
  // Q Kᵀ ⊙ Γ, and the inverse in Δ.
  PairTile reads;
  PairTile inverse;
  // β, G, exp G and Γ[last].
  float strengths[kChunk];
  float sums[kChunk];
  float since_start[kChunk];
  float until_end[kChunk];
};

struct ForwardChunk : Chunk {
  // What is inverted, transposed.
  alignas(16) float system[kChunk][kChunk + 4];
};

struct BackwardChunk : Chunk {
  TokenTile d_output;
  TokenTile d_writes;
  StateTile d_state;
  PairTile d_key_keys;
  // In parts, as Sums::AddDots leaves them: the gradients of β and of G, and that of G[last]
  // through the next state, by token and by row of the state.
  float d_strengths[kChunk][kWarpsAcross];
  float d_sums[kChunk][kWarpsAcross];
  float d_written[kChunk][kWarpsAcross];
  float d_kept[kWidth][kWarpsAcross];
};

__device__ float Single(const uint16_t* at) { return Widen(*at).x; }

// Over a warp's lanes up to this one.
__device__ float RunningSum(float value) {
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const float before = __shfl_up_sync(0xFFFFFFFF, value, gap);
    if (threadIdx.x % kWarp >= gap) value += before;
  }
  return value;
}

// The factor that makes a query or key of a row's pack.
__device__ float Normalizer(const Pack& pack) {
  return rsqrtf(Sum(Dot(pack, pack), kRowTeam) + kDeltaEpsilon);
}

// Where a block's chunk lies.
struct Place {
  __device__ Place(const DeltaPass& pass, int chunk) : pass(pass) {
    head = blockIdx.x % pass.value_heads;
    row = int64_t{blockIdx.x / pass.value_heads} * pass.tokens + chunk * kChunk;
    size = min(kChunk, pass.tokens - chunk * kChunk);
    kept = blockIdx.x * Cover(pass.tokens, kChunk) + chunk;
  }

  __device__ int Query() const { return head / (pass.value_heads / pass.key_heads) * kWidth; }
  __device__ int Key() const { return Query() + pass.key_heads * kWidth; }
  __device__ int Value() const { return (2 * pass.key_heads + head) * kWidth; }
  __device__ int Strength() const {
    return (2 * pass.key_heads + pass.value_heads) * kWidth + head;
  }
  __device__ int Decay() const { return Strength() + pass.value_heads; }

  __device__ uint4 Read(const Rows& matrix, int t, int column) const {
    return t < size ? *reinterpret_cast<const uint4*>(At(matrix, row + t, column)) : uint4{};
  }

  __device__ void Write(TokenSums& sums, const Rows& matrix, int first_column) const {
    sums.ForEach([&](int t, int column, float2 pair) {
      if (t >= size) return;
      *reinterpret_cast<uint32_t*>(At(matrix, row + t, first_column + column)) =
          Narrow(pair.x, pair.y);
    });
  }

  // What softplus takes.
  __device__ float DecayLogit(int t) const {
    return Single(At(pass.x, row + t, Decay())) + pass.biases[head];
  }

  __device__ void Load(Chunk& chunk) const {
    if (threadIdx.x < kWarp) LoadGates(chunk);
    TokenTile::ForEachPack([&](int t, int column) {
      const Pack query(Read(pass.x, t, Query() + column));
      const Pack key(Read(pass.x, t, Key() + column));
      chunk.values.PackAt(t, column) = Read(pass.x, t, Value() + column);
      (query * (Normalizer(query) * rsqrtf(kWidth))).Store(&chunk.queries.at[t][column]);
      (key * Normalizer(key)).Store(&chunk.keys.at[t][column]);
    });
  }

  // Two tokens to a lane.
  __device__ void LoadGates(Chunk& chunk) const {
    float logs[2] = {};
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * threadIdx.x + i;
      chunk.strengths[t] = t < size ? Sigmoid(Single(At(pass.x, row + t, Strength()))) : 0;
      if (t >= size) continue;
      const float logit = DecayLogit(t);
      logs[i] = -pass.rates[head] * (logit > 20 ? logit : log1pf(expf(logit)));
    }
    const float second = RunningSum(logs[0] + logs[1]);
    const float last = __shfl_sync(0xFFFFFFFF, second, kWarp - 1);
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * threadIdx.x + i;
      const float sum = i == 0 ? second - logs[1] : second;
      chunk.sums[t] = sum;
      chunk.since_start[t] = __expf(sum);
      chunk.until_end[t] = __expf(last - sum);
    }
  }

  const DeltaPass& pass;
  int head;
  int64_t row;
  int size;
  int64_t kept;
};

// Forward substitution. Eight threads share a column, with eight of its rows each.
__device__ void Invert(ForwardChunk& chunk) {
  const int column = threadIdx.x / kPack;
  const int top = threadIdx.x % kPack * kPack;
  Pack own = Each([&](int i) { return top + i == column ? 1.0F : 0.0F; });
  // A warp's columns are zero above their diagonal.
  for (int first = column / kPack * kPack; first < kChunk; first += kPack) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float solved = __shfl_sync(0xFFFFFFFF, own[i], first / kPack, kPack);
      own = own - Pack(&chunk.system[first + i][top]) * solved;
    }
  }
  for (int i = 0; i < kPack; ++i) chunk.inverse.at[top + i][column] = Narrow(own[i], 0);
}

__global__ void __launch_bounds__(kTileThreads, 1)
    Forward(const __grid_constant__ DeltaPass pass, Rows y) {
  auto& c = SharedMemory<ForwardChunk>();
  StateSums state;
  for (int chunk = 0; chunk < Cover(pass.tokens, kChunk); ++chunk) {
    const Place place(pass, chunk);
    place.Load(c);
    state.Store(c.state);
    __syncthreads();

    PairSums().AddNt(c.keys, c.keys).ForEach([&](int t, int s, float2 pair) {
      pair = c.DecayedBelow(t, s, pair);
      c.system[s][t] = c.strengths[t] * pair.x;
      c.system[s + 1][t] = c.strengths[t] * pair.y;
    });
    c.FindReads();
    c.Lacks().Scale([&](int t) { return c.strengths[t]; }).Store(c.values);
    if (pass.states != nullptr) c.state.Store(pass.states + place.kept * kWidth * kWidth);
    __syncthreads();

    Invert(c);
    TokenSums output;
    output.Add(c.queries, c.state).Scale([&](int t) { return c.since_start[t]; });
    __syncthreads();

    // The queries are done with, and give way to what the writes are at the chunk's end.
    TokenSums writes;
    writes.Add(c.inverse, c.values).Store(c.writes);
    writes.Scale([&](int t) { return c.until_end[t]; }).Store(c.queries);
    if (pass.states != nullptr) c.inverse.Store(pass.inverses + place.kept * kChunk * kChunk);
    __syncthreads();

    place.Write(output.Add(c.reads, c.writes), y, place.head * kWidth);
    state.Scale([&](int) { return c.since_start[kChunk - 1]; }).AddTn(c.keys, c.queries);
    __syncthreads();
  }
}

// By one warp, with two tokens to a lane. A log decay is part of every later G, and of G[last].
__device__ void WriteGateGradients(const Place& place, const BackwardChunk& c, const Rows& dx) {
  const auto whole = [](const float* parts) { return parts[0] + parts[1] + parts[2] + parts[3]; };
  const int first = 2 * threadIdx.x;
  float kept = 0;
  for (int row = threadIdx.x; row < kWidth; row += kWarp) kept += whole(c.d_kept[row]);
  const float all = Sum(kept + whole(c.d_sums[first]) + whole(c.d_sums[first + 1]), kWarp);
  const auto lost = [&](int t) { return whole(c.d_written[t]) - whole(c.d_sums[t]); };
  float d_log = all + RunningSum(lost(first) + lost(first + 1));
  for (int t = first + 1; t >= first; --t) {
    d_log -= lost(t);
    if (t >= place.size) continue;
    const float d_strength = whole(c.d_strengths[t]) * c.strengths[t] * (1 - c.strengths[t]);
    const float d_decay = -d_log * place.pass.rates[place.head] * Sigmoid(place.DecayLogit(t));
    *At(dx, place.row + t, place.Strength()) = Narrow(d_strength, 0);
    *At(dx, place.row + t, place.Decay()) = Narrow(d_decay, 0);
  }
}

// Leaves each value head's gradients of Q and K in `heads`.
__global__ void __launch_bounds__(kTileThreads, 1)
    Backward(const __grid_constant__ DeltaPass pass, Rows dy, Rows heads, Rows dx) {
  auto& c = SharedMemory<BackwardChunk>();
  const auto strength = [&](int t) { return c.strengths[t]; };
  const auto until_end = [&](int t) { return c.until_end[t]; };
  StateSums d_state;
  for (int chunk = Cover(pass.tokens, kChunk) - 1; chunk >= 0; --chunk) {
    const Place place(pass, chunk);
    c.state.Load(pass.states + place.kept * kWidth * kWidth);
    c.inverse.Load(pass.inverses + place.kept * kChunk * kChunk);
    TokenTile::ForEachPack([&](int t, int column) {
      c.d_output.PackAt(t, column) = place.Read(dy, t, place.head * kWidth + column);
    });
    place.Load(c);
    d_state.Store(c.d_state);
    const int row = threadIdx.x / kWarpsAcross;
    const int part = threadIdx.x % kWarpsAcross;
    c.d_kept[row][part] = 0;
    if (row < kChunk) c.d_strengths[row][part] = c.d_sums[row][part] = c.d_written[row][part] = 0;
    __syncthreads();

    const TokenSums lacks = c.Lacks();
    TokenSums(lacks).Scale(strength).Store(c.values);
    c.FindReads();
    __syncthreads();

    TokenSums().Add(c.inverse, c.values).Store(c.writes);
    TokenSums()
        .Add(c.keys, c.d_state)
        .Scale(until_end)
        .AddTn(c.reads, c.d_output)
        .Store(c.d_writes);
    __syncthreads();

    // `values` gets the gradient of diag(β) R, and `reads` that of Q Kᵀ.
    TokenSums d_lacks;
    d_lacks.AddTn(c.inverse, c.d_writes).AddDots(lacks, 1, c.d_strengths).Store(c.values);
    place.Write(d_lacks.Scale(strength), dx, place.Value());
    PairSums().AddNt(c.d_output, c.writes).ForEach([&](int t, int s, float2 pair) {
      c.reads.Set(t, s, c.Decayed(t, s, pair));
    });
    __syncthreads();

    // `d_writes` gets the gradient of K S, and `d_output` that of Q S.
    d_lacks.Scale([&](int t) { return -c.since_start[t]; }).Store(c.d_writes);
    TokenSums::Of(c.d_output).Scale([&](int t) { return c.since_start[t]; }).Store(c.d_output);
    PairSums()
        .AddNt(c.values, c.writes)
        .ForEach(
            [&](int t, int s, float2& pair) { pair = c.DecayedBelow(t, s, {-pair.x, -pair.y}); })
        .AddDots(PairSums().AddNt(c.keys, c.keys), 1, c.d_strengths)
        .Scale(strength)
        .Store(c.d_key_keys);
    __syncthreads();

    // G[t] is a factor e^G on what token t reads with, and e^-G on the key that it writes with.
    TokenSums d_queries;
    d_queries.AddNt(c.d_output, c.state)
        .Add(c.reads, c.keys)
        .AddDots(TokenSums::Of(c.queries), 1, c.d_sums);
    place.Write(d_queries, heads, place.head * kWidth);
    TokenSums writing;
    writing.AddTn(c.reads, c.queries)
        .AddTn(c.d_key_keys, c.keys)
        .AddDots(TokenSums::Of(c.keys), -1, c.d_sums);
    const auto add = [](int, int, float2& pair, float2 other) {
      pair = {pair.x + other.x, pair.y + other.y};
    };
    writing.With(TokenSums()
                     .AddNt(c.writes, c.d_state)
                     .Scale(until_end)
                     .AddDots(TokenSums::Of(c.keys), 1, c.d_written),
                 add);
    writing.With(TokenSums()
                     .AddNt(c.d_writes, c.state)
                     .Add(c.d_key_keys, c.keys)
                     .AddDots(TokenSums::Of(c.keys), 1, c.d_sums),
                 add);
    place.Write(writing, heads, (pass.value_heads + place.head) * kWidth);
    d_state.Scale([&](int) { return c.since_start[kChunk - 1]; })
        .AddDots(StateSums::Of(c.state), 1, c.d_kept)
        .AddTn(c.queries, c.d_output)
        .AddTn(c.keys, c.d_writes);
    __syncthreads();

    if (threadIdx.x < kWarp) WriteGateGradients(place, c, dx);
    __syncthreads();
  }
}

// A team for each query and key: sums its value heads' gradients, and takes them through its norm.
__global__ void JoinHeads(DeltaPass pass, Rows heads, Rows dx) {
  const Member member(kRowTeam);
  const int64_t row = member.team / (2 * pass.key_heads);
  const int head = member.team % (2 * pass.key_heads);
  if (row >= dx.rows) return;
  const int group = pass.value_heads / pass.key_heads;
  Pack slope;
  for (int i = 0; i < group; ++i)
    slope = slope + Pack(At(heads, row, (head * group + i) * kWidth + member.first));
  const Pack x(At(pass.x, row, head * kWidth + member.first));
  const float inverse = Normalizer(x);
  const float back = Sum(Dot(x, slope), kRowTeam) * inverse * inverse;
  const float gain = head < pass.key_heads ? rsqrtf(kWidth) : 1;
  ((slope - x * back) * (inverse * gain)).Store(At(dx, row, head * kWidth + member.first));
}

Shape Blocks(const DeltaPass& pass, bool backward) {
  return {static_cast<unsigned>(pass.x.rows / pass.tokens * pass.value_heads), kTileThreads,
          static_cast<int>(DeltaSharedBytes(backward))};
}

}  // namespace

int64_t DeltaSharedBytes(bool backward) {
  return backward ? sizeof(BackwardChunk) : sizeof(ForwardChunk);
}

void DeltaRule(const DeltaPass& pass, const Rows& y) {
  Launch(Forward, Blocks(pass, false), pass, y);
}

void DeltaGradient(const DeltaPass& pass, const Rows& dy, const Rows& scratch, const Rows& dx) {
  Launch(Backward, Blocks(pass, true), pass, dy, scratch, dx);
  Launch(JoinHeads, Threads(dx.rows * 2 * pass.key_heads * kRowTeam), pass, scratch, dx);
}

}  // namespace quarry::cuda
