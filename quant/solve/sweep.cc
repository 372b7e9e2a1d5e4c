#include "quant/solve/sweep.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "quant/solve/heads.h"
#include "quant/solve/hessian.h"
#include "quant/solve/round_matrix.h"
#include "quant/stored_states.h"

namespace quarry {
namespace {

class Sweep {
 public:
  Sweep(const TuningProblem& problem, Monitor& monitor, bool refit)
      : problem_(problem),
        monitor_(monitor),
        refit_(refit),
        ops_(problem.ops()),
        source_(problem.MakeBlock()),
        block_(source_),
        actual_(block_, Held(problem.hidden, ops_)),
        clean_(problem.clean.IsSame(problem.hidden)
                   ? StoredStates(source_, actual_.residual())
                   : StoredStates(source_, Held(problem.clean, ops_))) {}

  QuantizedSets Run() {
    if (const auto saved = monitor_.saved_state()) Restore(*saved);
    for (const auto& [set, grid] : problem_.grids) {
      actual_.AdvanceTo(set, monitor_.scratch());
      if (!solved_.contains(set)) {
        GatherSums(set);
        solved_[set] = Solve(set, grid);
        summed_ = 0;
      }
      block_.SetWeight(set, solved_[set].Dequantize());
    }
    if (problem_.pass_on) actual_.PassOn(problem_.hidden, problem_.pass_on);
    return std::move(solved_);
  }

 private:
  // With nothing in between, so that it can be fitted to what the residual stream lacks.
  bool AddsToResidual(int set) const {
    return block_.sets()[set].adds_to_residual() && block_.sets()[set].norm_after.empty();
  }

  // There is nothing to undo before the first quantized set of a chain.
  bool Fits(int set) const {
    return refit_ &&
           (set != problem_.grids.begin()->first || !problem_.hidden.IsSame(problem_.clean));
  }

  void GatherSums(int set) {
    const LayerSet& layers = block_.sets()[set];
    // The last set's target is the block's.
    const int compared = set + (AddsToResidual(set) ? 1 : 0);
    if (Fits(set) && compared < block_.set_count()) clean_.AdvanceTo(compared, monitor_.scratch());
    for (int passed = 0; passed < clean_.stored_set(); ++passed)
      source_.SetProduct(passed, nullptr);
    if (summed_ == 0) {
      const int64_t shortfalls = AddsToResidual(set) ? layers.outputs() : layers.inputs;
      hessian_ = at::zeros({layers.inputs, layers.inputs}, ops_.options());
      cross_ = at::zeros({Fits(set) ? shortfalls : 0, layers.inputs}, ops_.options());
    }
    const std::vector<int64_t> samples = AllSamples(actual_.samples());
    ForEachSlice(ops_, std::span(samples).subspan(summed_), actual_.tokens(), [&](auto slice) {
      const at::Tensor input = actual_.LoadInput(slice);
      if (Fits(set)) {
        problem_.backend->AddProducts(Shortfall(set, input, slice), input, actual_.tokens(),
                                      cross_);
      }
      problem_.backend->AddToHessian(input, hessian_);
      summed_ += std::ssize(slice);
      const double part = static_cast<double>(summed_) / static_cast<double>(samples.size());
      monitor_.ReportProgress((std::ssize(solved_) + part) / std::ssize(problem_.grids),
                              std::nullopt);
      monitor_.SaveStateIfDue([this](const fs::path& path) { Save(path); });
    });
  }

  // What the source model has and this one lacks: in the residual stream after a set that adds to
  // it, and otherwise in the set's input.
  at::Tensor Shortfall(int set, const at::Tensor& input, std::span<const int64_t> slice) const {
    if (!AddsToResidual(set)) return clean_.LoadInput(slice).sub_(input);
    const at::Tensor wanted = set + 1 < block_.set_count()
                                  ? clean_.LoadResidual(slice)
                                  : ops_.Activations(Streamed(problem_.target, ops_).Gather(slice));
    const Block::State state{actual_.LoadResidual(slice), input, actual_.tokens()};
    return wanted.sub_(block_.Advance(state, set, set + 1).residual);
  }

  QuantizedMatrix Solve(int set, const Grid& grid) {
    const LayerSet& layers = block_.sets()[set];
    // Memory is at its peak here, and this product is about to be replaced.
    block_.SetProduct(set, nullptr);
    const Factor factor =
        FactorFor(layers.layers.front().name, std::exchange(hessian_, {}),
                  actual_.samples() * actual_.tokens(), refit_ ? SearchedGroup(grid) : 0, monitor_);
    const at::Tensor weight = LoadMatrix(layers, problem_.load, ops_.options());
    const Backend& backend = *problem_.backend;
    if (!refit_) return backend.RoundOnFixedGrids(weight, grid, factor);
    at::Tensor fitted = weight;
    if (Fits(set)) {
      const at::Tensor change = factor.Solve(std::exchange(cross_, {}));
      fitted =
          (AddsToResidual(set) ? change : ops_.exact().Linear(weight, change.t())).add_(weight);
    }
    if (layers.role != LayerSet::kIntoMixer) {
      return backend.RoundOnSearchedGrids(fitted, weight, grid, factor);
    }
    return RoundByHeads(fitted, grid, HeadHessians(problem_, source_),
                        [&](const at::Tensor& rows, const at::Tensor& values) {
                          return backend.RoundOnSearchedGrids(values, weight.index_select(0, rows),
                                                              grid, factor);
                        });
  }

  void Save(const fs::path& path) const {
    std::map<std::string, at::Tensor> tensors = SetTensors(solved_);
    tensors.insert(
        {{"hessian", hessian_}, {"cross", cross_}, {"summed", at::tensor(summed_, at::kLong)}});
    SaveTensors(path, tensors);
  }

  void Restore(const fs::path& path) {
    const TensorIndex saved = ReadSafetensorsIndex(path);
    solved_ = LoadSets(saved, problem_.grids, ops_.device());
    hessian_ = LoadTensor(saved.at("hessian")).to(ops_.device());
    cross_ = LoadTensor(saved.at("cross")).to(ops_.device());
    summed_ = ReadValues<int64_t>(saved.at("summed")).at(0);
  }

  const TuningProblem& problem_;
  Monitor& monitor_;
  bool refit_;
  const Ops& ops_;
  Block source_;
  // With the sets that have been solved in place of the source's.
  Block block_;
  StoredStates actual_;
  StoredStates clean_;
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
