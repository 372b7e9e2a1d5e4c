// The solver's loop over columns. A thread takes one row on one candidate grid.

#include "model/cuda/launch.cuh"
#include "quant/cuda/kernels.h"

namespace quarry::cuda {
namespace {

// Columns whose values a thread has in registers at a time.
constexpr int kBatch = 32;
constexpr int kRowsInBlock = kThreads / kMostCandidates;

// On a grid that has only the level zero, if the group must stay so.
__device__ float Level(const Grid& grid, const GroupGrid& fitted, bool stays_zero, float quotient) {
  return stays_zero ? 0 : fminf(fmaxf(NearestLevel(grid, quotient), fitted.lowest), fitted.highest);
}

// For the threads of one row: this one's grid for the values.
__device__ GroupGrid Try(const Grid& grid, const Candidates& candidates, const float* values,
                         int count) {
  float below = 0;
  float above = 0;
  for (int i = threadIdx.x % kWarp; i < count; i += kWarp) {
    below = fmaxf(below, -values[i]);
    above = fmaxf(above, values[i]);
  }
  const Shares shares = candidates.shares[min(threadIdx.x % kMostCandidates, candidates.count - 1)];
  return FitGroup({-Largest(below, kWarp), Largest(above, kWarp), shares.low, shares.high}, grid);
}

// Whether this thread is the first of its row's with the least cost.
__device__ bool IsBest(float cost) {
  __shared__ unsigned long long best[kRowsInBlock];
  unsigned long long& least = best[threadIdx.x / kMostCandidates];
  // Floats that are not negative are ordered as their bits are.
  const unsigned long long own =
      static_cast<unsigned long long>(__float_as_uint(cost)) << 32 | threadIdx.x;
  if (threadIdx.x % kMostCandidates == 0) least = own;
  __syncthreads();
  atomicMin(&least, own);
  __syncthreads();
  return least == own;
}

__global__ void ChooseGroups(Solving m, const __grid_constant__ Candidates candidates) {
  const int64_t groups = m.grid.Groups(m.width);
  // Spare threads repeat the last group, as all must reach the barriers.
  const int64_t wanted = ThreadIndex() / kMostCandidates;
  const int64_t index = min(wanted, m.rows * groups - 1);
  const int64_t first = index % groups * m.grid.group_size;
  const int count = m.grid.GroupSize(index % groups, m.width);
  const float* values = m.values + index / groups * m.width + first;
  const GroupGrid fitted = Try(m.grid, candidates, values, count);
  float cost = 0;
  for (int i = 0; i < count; ++i) {
    const float miss = values[i] - fitted.scale * Level(m.grid, fitted, m.stays_zero[index],
                                                        values[i] / fitted.scale);
    cost += miss * miss * m.importance[first + i];
  }
  if (IsBest(cost) && index == wanted) m.grids[index] = fitted;
}

// What all rows of a run share. Columns past its end have no importance.
struct Run {
  __device__ void Load(const Solving& m, int64_t first, int count) {
    for (int i = threadIdx.x; i < kLongestRun * kLongestRun; i += blockDim.x) {
      const int k = i / kLongestRun;
      const int j = i % kLongestRun;
      shares[j][k] = j < k && k < count ? m.feedback[(first + k) * m.width + first + j] : 0;
    }
    for (int k = threadIdx.x; k < kLongestRun; k += blockDim.x) {
      importance[k] = k < count ? m.importance[first + k] : 0;
      columns[k] = m.order[first + min(k, count - 1)];
    }
    __syncthreads();
  }

  // [j][k]: of column j's error, what column k takes in.
  alignas(16) float shares[kLongestRun][kLongestRun + 4];
  float importance[kLongestRun];
  int columns[kLongestRun];
};

// Fills `errors` and gives their cost. `round(k, value)` gives column k's rounded weight.
template <typename Round>
__device__ float RoundRow(const Run& run, const float* weights, const float* all_values, int count,
                          const Round& round, float* errors) {
  float cost = 0;
  for (int first = 0; first < count; first += kBatch) {
    float values[kBatch];
    // From the four columns that hold column `from` on.
    const auto take_in = [&](int j, float error, int from) {
#pragma unroll
      for (int k = 0; k < kBatch; k += 4) {
        if (k + 3 < from) continue;
        const float4 shares = *reinterpret_cast<const float4*>(&run.shares[j][first + k]);
        values[k] += shares.x * error;
        values[k + 1] += shares.y * error;
        values[k + 2] += shares.z * error;
        values[k + 3] += shares.w * error;
      }
    };
#pragma unroll
    for (int k = 0; k < kBatch; ++k) values[k] = all_values[min(first + k, count - 1)];
#pragma unroll 4
    for (int j = 0; j < first; ++j) take_in(j, errors[j], 0);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const float rounded = round(first + k, values[k]);
      cost += (values[k] - rounded) * (values[k] - rounded) * run.importance[first + k];
      errors[first + k] = weights[min(first + k, count - 1)] - rounded;
      take_in(first + k, errors[first + k], k + 1);
    }
  }
  return cost;
}

// An error leads back to its level.
__device__ void Commit(const Solving& m, const Run& run, int64_t row, int64_t first, int count,
                       int k, const GroupGrid& fitted, float error) {
  const float level =
      NearestLevel(m.grid, (m.weights[row * m.width + first + k] - error) / fitted.scale);
  m.errors[row * count + k] = error;
  m.codes[row * m.width + run.columns[k]] = ToCode(level, ZeroPoint(fitted, m.grid), m.grid);
}

template <bool kIntegers>
__global__ void __launch_bounds__(kThreads)
    SearchRun(Solving m, int64_t first, int count, const __grid_constant__ Candidates candidates) {
  auto& run = SharedMemory<Run>();
  run.Load(m, first, count);
  if constexpr (kIntegers) m.grid.number = Number::kInteger;
  const int own_row = threadIdx.x / kMostCandidates;
  for (int64_t top = blockIdx.x * kRowsInBlock; top < m.rows; top += gridDim.x * kRowsInBlock) {
    const int64_t row = min(top + own_row, m.rows - 1);
    const int64_t group = row * m.grid.Groups(m.width) + run.columns[0] / m.grid.group_size;
    const float* values = m.values + row * m.width + first;
    const GroupGrid fitted = Try(m.grid, candidates, values, count);
    const bool stays_zero = m.stays_zero[group];
    const float inverse = 1 / fitted.scale;
    const auto round = [&](int, float value) {
      return fitted.scale * Level(m.grid, fitted, stays_zero, value * inverse);
    };
    float errors[kLongestRun];
    const float cost =
        RoundRow(run, m.weights + row * m.width + first, values, count, round, errors);

    // The best hands its result to the whole row's threads.
    __shared__ float best_errors[kRowsInBlock][kLongestRun];
    __shared__ GroupGrid best_grids[kRowsInBlock];
    if (IsBest(cost)) {
#pragma unroll 8
      for (int k = 0; k < count; ++k) best_errors[own_row][k] = errors[k];
      best_grids[own_row] = fitted;
      if (row == top + own_row) m.grids[group] = fitted;
    }
    __syncthreads();
    for (int k = threadIdx.x % kMostCandidates; k < count && row == top + own_row;
         k += kMostCandidates) {
      Commit(m, run, row, first, count, k, best_grids[own_row], best_errors[own_row][k]);
    }
  }
}

__global__ void RoundOnGrids(Solving m, int64_t first, int count) {
  auto& run = SharedMemory<Run>();
  run.Load(m, first, count);
  const int64_t row = ThreadIndex();
  if (row >= m.rows) return;
  const int64_t groups = row * m.grid.Groups(m.width);
  const auto group = [&](int k) {
    return groups + run.columns[k] / static_cast<int>(m.grid.group_size);
  };
  const auto round = [&](int k, float value) {
    const GroupGrid fitted = m.grids[group(k)];
    return fitted.scale * Level(m.grid, fitted, m.stays_zero[group(k)], value / fitted.scale);
  };
  float errors[kLongestRun];
  RoundRow(run, m.weights + row * m.width + first, m.values + row * m.width + first, count, round,
           errors);
  for (int k = 0; k < count; ++k)
    Commit(m, run, row, first, count, k, m.grids[group(k)], errors[k]);
}

__global__ void EncodeEach(Grid grid, const GroupGrid* grids, int64_t count, float* scales,
                           uint8_t* zeros) {
  const int64_t i = ThreadIndex();
  if (i >= count) return;
  scales[i] = grids[i].scale;
  zeros[i] = ZeroPoint(grids[i], grid);
}

}  // namespace

void ChooseGrids(const Solving& matrix, const Candidates& candidates) {
  Launch(ChooseGroups, Threads(matrix.rows * matrix.grid.Groups(matrix.width) * kMostCandidates),
         matrix, candidates);
}

void RoundRun(const Solving& matrix, int64_t first, int count, const Candidates& candidates) {
  if (candidates.count == 0) {
    constexpr int kRows = 128;
    Launch(RoundOnGrids, {static_cast<unsigned>(Cover(matrix.rows, kRows)), kRows, sizeof(Run)},
           matrix, first, count);
    return;
  }
  // Each block loads the run's feedback, so a long matrix gives it several turns.
  constexpr int64_t kMostBlocks = 1024;
  const auto blocks =
      static_cast<unsigned>(std::min(kMostBlocks, Cover(matrix.rows, kRowsInBlock)));
  Launch(matrix.grid.is_float() ? SearchRun<false> : SearchRun<true>,
         {blocks, kThreads, sizeof(Run)}, matrix, first, count, candidates);
}

void EncodeGrids(const Grid& grid, const GroupGrid* grids, int64_t count, float* scales,
                 uint8_t* zeros) {
  Launch(EncodeEach, Threads(count), grid, grids, count, scales, zeros);
}

}  // namespace quarry::cuda
