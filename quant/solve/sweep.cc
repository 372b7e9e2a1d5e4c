#include "quant/solve/sweep.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <format>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/byte_gradient.h"
#include "quant/solve/round_matrix.h"
#include "quant/stored_states.h"

namespace quarry {
namespace {

// sum += xᵀ * x, in the tiles on and below the diagonal only.
void AddLowerProducts(const at::Tensor& x, const at::Tensor& sum) {
  const int64_t size = x.size(1);
  const int64_t edge = size <= 2048 ? 192 : 512;
  const int64_t tiles = CeilDiv(size, edge);
  ParallelFor(tiles * tiles, [&, all = View(x)](int64_t i) {
    const int64_t row = i / tiles * edge;
    const int64_t column = i % tiles * edge;
    if (column > row) return;
    const Tile tile{row, std::min(edge, size - row), column, std::min(edge, size - column)};
    MultiplyInTask(all.Columns(tile.row, tile.rows).Transposed(),
                   all.Columns(tile.column, tile.columns), tile.Of(View(sum)), /*add=*/true);
  });
}

class Sweep {
 public:
  Sweep(const TuningProblem& problem, Monitor& monitor, bool refit)
      : problem_(problem),
        monitor_(monitor),
        refit_(refit),
        source_(problem.architecture, problem.block, problem.load, CpuOps(), problem.product_type),
        block_(source_),
        clean_(source_, problem.clean),
        actual_(block_, problem.hidden) {}

  QuantizedSets Run() {
    if (const auto saved = monitor_.saved_state()) Restore(*saved);
    for (const auto& [set, grid] : problem_.grids) {
      actual_.AdvanceTo(set, monitor_.scratch());
      // The last set's target is the block's.
      if (const int at = set + (AddsToResidual(set) ? 1 : 0); refit_ && at < block_.set_count()) {
        clean_.AdvanceTo(at, monitor_.scratch());
      }
      if (!solved_.contains(set)) {
        GatherSums(set);
        solved_[set] = Solve(set, grid);
        summed_ = 0;
      }
      block_.SetWeight(set, solved_[set].Dequantize());
    }
    return std::move(solved_);
  }

 private:
  bool AddsToResidual(int set) const { return block_.sets()[set].adds_to_residual; }

  void GatherSums(int set) {
    const LayerSet& layers = block_.sets()[set];
    if (summed_ == 0) {
      hessian_ = at::zeros({layers.inputs, layers.inputs});
      cross_ = at::zeros({!refit_               ? 0
                          : AddsToResidual(set) ? layers.outputs()
                                                : layers.inputs,
                          layers.inputs});
    }
    const std::vector<int64_t> samples = AllSamples(actual_.samples());
    ForEachSlice(
        std::span(samples).subspan(summed_), actual_.tokens(), [&](std::span<const int64_t> slice) {
          const Block::State state = actual_.Load(slice);
          if (refit_)
            ByteGradient(Shortfall(set, state, slice)).OfWeight(state.input, cross_, /*add=*/true);
          AddLowerProducts(state.input, hessian_);
          summed_ += std::ssize(slice);
          const double part = static_cast<double>(summed_) / static_cast<double>(samples.size());
          monitor_.ReportProgress((std::ssize(solved_) + part) / std::ssize(problem_.grids),
                                  std::nullopt);
          monitor_.SaveStateIfDue([this](const fs::path& path) { Save(path); });
        });
  }

  // What the source model has and this one lacks: in the residual stream after a set that adds to
  // it, and otherwise in the set's input.
  at::Tensor Shortfall(int set, const Block::State& state, std::span<const int64_t> slice) const {
    if (!AddsToResidual(set)) return clean_.Load(slice).input.sub_(state.input);
    const at::Tensor wanted = set + 1 < block_.set_count()
                                  ? clean_.Load(slice).residual
                                  : GatherRows(problem_.target, slice).flatten(0, 1).to(at::kFloat);
    return wanted.sub_(block_.Advance(state, set, set + 1).residual);
  }

  QuantizedMatrix Solve(int set, const Grid& grid) {
    // The fewer the tokens for each input, the more of the sums is chance, which the solution must
    // not follow.
    const auto tokens = static_cast<double>(actual_.samples() * actual_.tokens());
    const double damping = std::max(0.01, 16 * static_cast<double>(hessian_.size(0)) / tokens);
    const Factor factor(hessian_.tril_().add(hessian_.tril(-1).t()), refit_ ? grid.group_size : 0,
                        damping);
    if (factor.damping() > damping) {
      monitor_.Log(std::format("the inputs of {} are nearly singular, so damping rose to {:g}",
                               block_.sets()[set].layers.front().name, factor.damping()));
    }
    const at::Tensor weight = LoadMatrix(block_.sets()[set], problem_.load);
    if (!refit_) return RoundOnFixedGrids(weight, grid, factor);
    const at::Tensor change = factor.Solve(cross_);
    const at::Tensor fitted =
        (AddsToResidual(set) ? change : Multiply(weight, change)).add_(weight);
    return RoundOnSearchedGrids(fitted, weight, grid, factor);
  }

  void Save(const fs::path& path) const {
    std::map<std::string, at::Tensor> tensors = {
        {"hessian", hessian_}, {"cross", cross_}, {"summed", at::tensor(summed_, at::kLong)}};
    for (const auto& [set, matrix] : solved_) {
      tensors[std::format("{}.codes", set)] = matrix.codes;
      tensors[std::format("{}.scales", set)] = matrix.scales;
      tensors[std::format("{}.zeros", set)] = matrix.zeros;
    }
    SaveTensors(path, tensors);
  }

  void Restore(const fs::path& path) {
    const TensorIndex saved = ReadSafetensorsIndex(path);
    hessian_ = LoadTensor(saved.at("hessian"));
    cross_ = LoadTensor(saved.at("cross"));
    summed_ = ReadValues<int64_t>(saved.at("summed")).at(0);
    for (int set = 0; set < block_.set_count(); ++set) {
      const auto load = [&](const char* part) {
        return LoadTensor(saved.at(std::format("{}.{}", set, part)));
      };
      if (saved.contains(std::format("{}.codes", set)))
        solved_[set] = {load("codes"), load("scales"), load("zeros")};
    }
  }

  const TuningProblem& problem_;
  Monitor& monitor_;
  bool refit_;
  Block source_;
  // With the sets that have been solved in place of the source's.
  Block block_;
  StoredStates clean_;
  StoredStates actual_;
  QuantizedSets solved_;
  // For the set in hand, over its first `summed_` samples: inputᵀ * input and shortfallᵀ * input.
  at::Tensor hessian_;
  at::Tensor cross_;
  int64_t summed_ = 0;
};

}  // namespace

QuantizedSets Gptq(const TuningProblem& problem, Monitor& monitor) {
  return Sweep(problem, monitor, /*refit=*/false).Run();
}

QuantizedSets Refit(const TuningProblem& problem, Monitor& monitor) {
  return Sweep(problem, monitor, /*refit=*/true).Run();
}

}  // namespace quarry
