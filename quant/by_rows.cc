#include "quant/by_rows.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "model/cpu/parallel.h"
#include "quant/cpu/grid_search.h"
#include "quant/cpu/kernels.h"
#include "quant/phase.h"
#include "quant/rounding.h"
#include "quant/samples.h"
#include "quant/solve/hessian.h"
#include "quant/solve/round_matrix.h"

namespace quarry {
namespace {

using RowsTask = std::function<void(int64_t first, const at::Tensor& rows)>;

// Hands a layer's rows to `task` on all threads, or many at once for a device, and calls `between`
// with the rows done so far.
void ForEachRun(const TuningProblem& problem, const Layer& layer, bool for_device,
                const RowsTask& task, const std::function<void(int64_t)>& between) {
  constexpr int64_t kWaveRows = 128 * kSolvedRows;
  for (int64_t wave = 0; wave < layer.outputs; wave += kWaveRows) {
    const int64_t rows = std::min(kWaveRows, layer.outputs - wave);
    const auto run = [&](int64_t first, int64_t count) {
      task(first, problem.load_rows(problem.WeightName(layer), first, count));
    };
    if (for_device) {
      run(wave, rows);
    } else {
      ParallelFor(CeilDiv(rows, kSolvedRows),
                  [&](int64_t i) { run(wave + i * kSolvedRows, kSolvedRows); });
    }
    between(rows);
  }
}

using Round = std::function<QuantizedMatrix(const at::Tensor& rows, const Grid& grid)>;

QuantizedLayers RoundEach(const TuningProblem& problem, const Round& round, Monitor& monitor,
                          bool on_device = false) {
  const std::vector<LayerSet> sets = LayerSets(problem.architecture, problem.unit);
  double total = 0;
  for (const auto& [set, grid] : problem.grids) total += static_cast<double>(sets[set].outputs());
  double done = 0;
  QuantizedLayers layers;
  for (const auto& [set, grid] : problem.grids) {
    for (const Layer& layer : sets[set].layers) {
      QuantizedLayer& own = layers[layer.name] = EmptyLayer(grid, layer.outputs, sets[set].inputs);
      ForEachRun(
          problem, layer, on_device,
          [&](int64_t first, const at::Tensor& rows) {
            CopyRows(round(rows, own.grid), 0, own, first);
          },
          [&](int64_t rows) {
            monitor.ReportProgress((done += static_cast<double>(rows)) / total, std::nullopt);
          });
    }
  }
  return layers;
}

}  // namespace

void ChooseDivisors(TuningProblem& problem) {
  const std::vector<LayerSet> sets = LayerSets(problem.architecture, problem.unit);
  for (auto& [set, grid] : problem.grids) {
    if (grid.number != Number::kNvfp4) continue;
    float largest = 1e-6F;
    for (const Layer& layer : sets[set].layers) {
      std::vector<float> peaks(CeilDiv(layer.outputs, kSolvedRows));
      ForEachRun(
          problem, layer, /*for_device=*/false,
          [&](int64_t first, const at::Tensor& rows) {
            peaks[first / kSolvedRows] = rows.abs().max().item<float>();
          },
          [](int64_t) {});
      largest = std::max(largest, std::ranges::max(peaks));
    }
    // With room for a method to stretch the largest group.
    grid.divisor = std::ldexp(0.5F, std::ilogb(kE4M3.largest * kE2M1.largest / largest));
  }
}

QuantizedLayers RoundToNearest(const TuningProblem& problem, Monitor& monitor) {
  return RoundEach(
      problem,
      [](const at::Tensor& rows, const Grid& grid) { return Rounding(rows, grid).Encode(); },
      monitor);
}

QuantizedLayers RoundOnBestGrids(const TuningProblem& problem, Monitor& monitor) {
  return RoundEach(
      problem,
      [](const at::Tensor& rows, const Grid& grid) {
        QuantizedMatrix matrix = EmptyMatrix(rows, grid);
        const at::Tensor groups = InGroups(rows.to(at::kFloat), grid.group_size);
        const at::Tensor codes = groups.new_empty(groups.sizes(), at::kByte);
        SearchGrids(grid, groups.const_data_ptr<float>(), matrix.scales.numel(),
                    codes.data_ptr<uint8_t>(), matrix.scales.data_ptr<float>(),
                    matrix.zeros.data_ptr<uint8_t>());
        matrix.codes = codes.flatten(1).slice(1, 0, rows.size(1)).contiguous();
        return matrix;
      },
      monitor);
}

QuantizedLayers SolveHead(const TuningProblem& problem, Monitor& monitor) {
  const Architecture& a = problem.architecture;
  const Ops& ops = problem.ops();
  const at::Tensor norm = LoadNorm(a, problem.load, a.final_norm()).to(ops.device());
  const int64_t samples = problem.hidden.shape()[0];
  const int64_t tokens = problem.hidden.shape()[1];
  const at::Tensor hessian = at::zeros({a.width, a.width}, ops.options());
  ForEachSlice(ops, AllSamples(samples), tokens, [&](std::span<const int64_t> slice) {
    const at::Tensor x = ops.Activations(Streamed(problem.hidden, ops).Gather(slice));
    problem.backend->AddToHessian(ops.Norm(x, norm, a.norm_epsilon), hessian);
    monitor.ReportProgress(0.3 * static_cast<double>(slice.back() + 1) / samples, std::nullopt);
  });
  const Factor factor = FactorFor(a.head_layer, hessian, samples * tokens,
                                  SearchedGroup(problem.grids.at(0)), monitor);
  Phase rounding(monitor, 0.3, 1, {});
  return RoundEach(
      problem,
      [&](const at::Tensor& rows, const Grid& grid) {
        const at::Tensor weights = rows.to(ops.device()).to(at::kFloat);
        return problem.backend->RoundOnSearchedGrids(weights, weights, grid, factor);
      },
      rounding, ops.on_device());
}

}  // namespace quarry
