// Gradient steps. A team of threads takes each group, and passes over its weights once more while
// they are still in the cache.

#include "model/cuda/launch.cuh"
#include "quant/cuda/kernels.h"

namespace quarry::cuda {
namespace {

struct Group {
  __device__ Group(const GroupedMatrix& shape, int team) : member(team), index(member.team) {
    const auto groups = static_cast<unsigned>(Cover(shape.width, shape.grid.group_size));
    const unsigned row = static_cast<unsigned>(index) / groups;
    const unsigned own = static_cast<unsigned>(index) % groups;
    start = row * shape.width + own * shape.grid.group_size;
    size = row < shape.rows ? shape.grid.GroupSize(own, shape.width) : 0;
  }

  // Calls `visit` with the place in the matrix of each of this thread's packs.
  template <typename Visit>
  __device__ void ForEachPack(const Visit& visit) const {
    member.ForEachPack(size, [&](int at) { visit(start + at); });
  }

  Member member;
  int64_t index;
  int64_t start;
  int size;
};

template <typename Matrix, typename... Parameters, typename... Arguments>
void LaunchOnGroups(void (*kernel)(Matrix, int, Parameters...), const Matrix& matrix,
                    const Arguments&... arguments) {
  const GroupedMatrix& shape = matrix.shape;
  // Two packs to a thread halve the work that is done once for each group.
  const int team = std::min(kWarp, TeamFor(shape.grid.group_size / 2));
  Launch(kernel, Threads(shape.rows * shape.grid.Groups(shape.width) * team), matrix, team,
         arguments...);
}

struct Rounded {
  // A true division: multiplying by the reciprocal would flip ties.
  __device__ Rounded(const RoundingMatrix& matrix, const GroupGrid& fitted, int64_t at)
      : offsets(matrix.offsets + at) {
    const Pack weights =
        matrix.weights != nullptr ? Pack(matrix.weights + at) : Pack(matrix.narrow_weights + at);
    quotients = Each([&](int i) { return weights[i] / fitted.scale; });
    unclamped =
        Each([&](int i) { return NearestLevel(matrix.shape.grid, quotients[i], offsets[i]); });
    levels = Each([&](int i) { return fminf(fmaxf(unclamped[i], fitted.lowest), fitted.highest); });
  }

  Pack offsets;
  Pack quotients;
  Pack unclamped;
  Pack levels;
};

__global__ void EncodeGroups(RoundingMatrix matrix, int team, uint8_t* codes, float* scales,
                             uint8_t* zeros) {
  const Group group(matrix.shape, team);
  if (group.size == 0) return;
  const Grid& grid = matrix.shape.grid;
  const GroupGrid fitted = FitGroup(matrix.ranges[group.index], grid);
  const uint8_t zero = ZeroPoint(fitted, grid);
  if (group.member.first == 0) {
    scales[group.index] = fitted.scale;
    zeros[group.index] = zero;
  }
  group.ForEachPack([&](int64_t at) {
    const Pack levels = Rounded(matrix, fitted, at).levels;
    uint64_t packed = 0;
    for (int i = 0; i < kPack; ++i) packed |= uint64_t{ToCode(levels[i], zero, grid)} << 8 * i;
    *reinterpret_cast<uint64_t*>(codes + at) = packed;
  });
}

__global__ void StepSigns(RoundingMatrix matrix, int team, const uint16_t* gradient, float rate,
                          uint16_t* dequantized) {
  const Group group(matrix.shape, team);
  if (group.size == 0) return;
  const Grid& grid = matrix.shape.grid;
  GroupRange range = matrix.ranges[group.index];
  GroupGrid fitted = FitGroup(range, grid);
  if (gradient != nullptr) {
    const float stride = fitted.scale < 0 ? -rate : rate;
    float by_scale = 0;
    float clamped = 0;
    group.ForEachPack([&](int64_t at) {
      Rounded rounded(matrix, fitted, at);
      const Pack slopes(gradient + at);
      for (int i = 0; i < kPack; ++i) {
        const bool inside = rounded.unclamped[i] == rounded.levels[i];
        by_scale += slopes[i] * (rounded.levels[i] - (inside ? rounded.quotients[i] : 0));
        clamped += inside ? 0 : slopes[i];
        if (inside && slopes[i] != 0) rounded.offsets[i] -= slopes[i] < 0 ? -stride : stride;
      }
      rounded.offsets.Store(matrix.offsets + at);
    });
    const ShareGradient shares =
        DifferentiateShares(range, grid, fitted, Sum(by_scale, team), Sum(clamped, team));
    range.low_share = StepShare(range.low_share, shares.low, rate);
    range.high_share = StepShare(range.high_share, shares.high, rate);
    if (group.member.first == 0) matrix.ranges[group.index] = range;
    fitted = FitGroup(range, grid);
  }
  group.ForEachPack([&](int64_t at) {
    (Rounded(matrix, fitted, at).levels * fitted.scale).Store(dequantized + at);
  });
}

__global__ void StepLevels(RefinedMatrix matrix, int team, const uint16_t* gradient,
                           RefinementRates rates, uint16_t* dequantized) {
  const Group group(matrix.shape, team);
  if (group.size == 0) return;
  float* all_levels = matrix.levels + (group.index * matrix.shape.grid.group_size - group.start);
  const auto rounded = [](const Pack& levels) {
    return Each([&](int i) { return rintf(levels[i]); });
  };
  float scale = matrix.scales[group.index];
  float square = matrix.scale_squares[group.index];
  float by_scale = 0;
  group.ForEachPack(
      [&](int64_t at) { by_scale += Dot(Pack(gradient + at), rounded(Pack(all_levels + at))); });
  StepScale(Sum(by_scale, team), rates, scale, square);
  if (group.member.first == 0) {
    matrix.scales[group.index] = scale;
    matrix.scale_squares[group.index] = square;
  }

  const float stride = copysignf(rates.level, scale);
  const float lowest = matrix.lowest[group.index] - kHalfCell;
  const float highest = matrix.highest[group.index] + kHalfCell;
  group.ForEachPack([&](int64_t at) {
    const Pack slopes(gradient + at);
    Pack squares(matrix.level_squares + at);
    Pack levels(all_levels + at);
    for (int i = 0; i < kPack; ++i) {
      squares[i] += (slopes[i] * slopes[i] + kTinySquare - squares[i]) * rates.forgetting;
      levels[i] =
          fminf(fmaxf(levels[i] - stride * slopes[i] * rsqrtf(squares[i]), lowest), highest);
    }
    squares.Store(matrix.level_squares + at);
    levels.Store(all_levels + at);
    (rounded(levels) * RoundToHalf(scale)).Store(dequantized + at);
  });
}

__global__ void TakeRowErrors(Rows output, Rows target, bool relative, float least_squares,
                              float* squares, int team) {
  const Member member(team);
  const int64_t row = member.team;
  if (row >= target.rows) return;
  float weight = 1;
  if (relative) {
    float size = 0;
    member.ForEachPack(target.width, [&](int at) {
      size += Dot(Pack(At(target, row, at)), Pack(At(target, row, at)));
    });
    weight = target.width / (Sum(size, team) + least_squares);
  }
  float sum = 0;
  member.ForEachPack(target.width, [&](int at) {
    const Pack error = Pack(At(output, row, at)) - Pack(At(target, row, at));
    sum += Dot(error, error);
    (error * weight).Store(At(target, row, at));
  });
  sum = Sum(sum, team);
  if (member.first == 0) squares[row] = weight * sum;
}

}  // namespace

void Encode(const RoundingMatrix& matrix, uint8_t* codes, float* scales, uint8_t* zeros) {
  LaunchOnGroups(EncodeGroups, matrix, codes, scales, zeros);
}

void SignStep(const RoundingMatrix& matrix, const uint16_t* gradient, float rate,
              uint16_t* dequantized) {
  LaunchOnGroups(StepSigns, matrix, gradient, rate, dequantized);
}

void RefineStep(const RefinedMatrix& matrix, const uint16_t* gradient, const RefinementRates& rates,
                uint16_t* dequantized) {
  LaunchOnGroups(StepLevels, matrix, gradient, rates, dequantized);
}

void TakeError(const Rows& output, const Rows& target, bool relative, float least_squares,
               float* squares) {
  const int team = TeamFor(target.width);
  Launch(TakeRowErrors, Threads(target.rows * team), output, target, relative, least_squares,
         squares, team);
}

}  // namespace quarry::cuda
