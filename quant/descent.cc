#include "quant/descent.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <format>
#include <random>

#include "model/device.h"
#include "model/sizes.h"
#include "quant/stored_states.h"

namespace quarry {
namespace {

// Each step's samples: whole batches from a shuffle, and a new shuffle when too few are left. A
// function of the step alone, so a saved state needs no generator.
std::vector<int64_t> Batch(const TuningProblem& problem, int64_t samples, int64_t step) {
  const int64_t batches = samples / problem.batch_size;
  std::seed_seq seed{problem.seed & 0xFFFFFFFF, problem.seed >> 32,
                     static_cast<uint64_t>(problem.unit.block),
                     static_cast<uint64_t>(step / batches)};
  std::vector<int64_t> order = AllSamples(samples);
  std::ranges::shuffle(order, std::mt19937_64(seed));
  const auto first = order.begin() + step % batches * problem.batch_size;
  return {first, first + problem.batch_size};
}

void RequireFinite(double loss) {
  TORCH_CHECK(std::isfinite(loss), "the block's output is not finite");
}

class Descent {
 public:
  // Without a `start`, this is SignRound.
  Descent(const TuningProblem& problem, const QuantizedSets& start, Monitor& monitor)
      : problem_(problem),
        start_(start),
        monitor_(monitor),
        backend_(*problem.backend),
        block_(problem.MakeBlock()),
        inputs_(block_, Streamed(problem.hidden, problem.ops())) {
    for (const auto& [set, grid] : problem.grids) {
      if (!start.empty() && grid.is_float()) {
        block_.SetWeight(set, start.at(set).Dequantize());
        continue;
      }
      const LayerSet& layers = block_.sets()[set];
      block_.SetProduct(
          set, [this, set](const at::Tensor& x) { return sets_.at(set).linear->Apply(x); });
      sets_.try_emplace(set, Begin(set),
                        backend_.MakeLinear({layers.outputs(), layers.inputs, inputs_.tokens(),
                                             problem.product_type, /*coarse=*/grid.bits <= 4}));
    }
    // What precedes the first tuned set never changes.
    inputs_.AdvanceTo(sets_.begin()->first, monitor.scratch());
    inputs_.Hold();
    target_ = Held(problem.target, problem.ops());
  }

  QuantizedSets Run() {
    if (const auto saved = monitor_.saved_state()) Restore(*saved);
    for (auto& [set, tuned] : sets_) {
      tuned.matrix->Dequantize(tuned.linear->weight());
      tuned.linear->Renew(step_);
    }
    while (step_ < problem_.iterations) {
      losses_.Add(Loss(step_));
      for (auto& [set, tuned] : sets_) {
        tuned.matrix->Step(tuned.linear->gradient(), step_, problem_.iterations,
                           tuned.linear->weight());
        tuned.linear->Renew(step_ + 1);
      }
      ++step_;
      Report(/*all=*/step_ == problem_.iterations);
      monitor_.SaveStateIfDue([this](const fs::path& path) { Save(path); });
    }

    // The rate has decayed to nothing, so the last step is the best in expectation; picking among
    // steps by the loss of different batches would mostly pick a batch. A few large steps can do
    // harm, though, so the first batch is tried again.
    const c10::NoGradGuard no_gradient;
    const auto last_loss = Loss(0).item<double>();
    RequireFinite(last_loss);
    const bool helped = last_loss <= first_loss_;
    monitor_.Log(std::format("loss {:.3e} -> {:.3e}{}", first_loss_, last_loss,
                             helped ? "" : ", so the steps are undone"));
    QuantizedSets result = start_;
    while (!sets_.empty()) {
      const int set = sets_.begin()->first;
      const std::unique_ptr<Tunable> tuned = std::move(sets_.extract(set).mapped().matrix);
      result[set] = helped ? tuned->Encode() : Begin(set)->Encode();
    }
    if (problem_.pass_on && start_.empty()) PassOn(result);
    return result;
  }

 private:
  struct TunedSet {
    std::unique_ptr<Tunable> matrix;
    std::unique_ptr<TunedLinear> linear;
  };

  std::unique_ptr<Tunable> Begin(int set) const {
    if (!start_.empty()) return backend_.MakeRefinement(start_.at(set));
    const LayerSet& layers = block_.sets()[set];
    const auto is_narrow = [&](const Layer& layer) {
      return problem_.load_rows(layer.name + ".weight", 0, 1).scalar_type() == at::kBFloat16;
    };
    const auto type = std::ranges::all_of(layers.layers, is_narrow) ? at::kBFloat16 : at::kFloat;
    return backend_.MakeRounding(LoadMatrix(layers, problem_.load, problem_.ops().options(type)),
                                 problem_.grids.at(set));
  }

  // Spares the next forward pass all that precedes the first tuned set.
  void PassOn(const QuantizedSets& result) {
    for (const auto& [set, matrix] : result) block_.SetWeight(set, matrix.Dequantize());
    inputs_.PassOn(problem_.hidden, problem_.pass_on);
  }

  void Report(bool all) {
    while (const std::optional<double> loss = losses_.Take(all)) {
      RequireFinite(*loss);
      if (reported_ == 0) first_loss_ = *loss;
      monitor_.ReportProgress(static_cast<double>(++reported_) / problem_.iterations, loss);
    }
  }

  at::Tensor Zero() const { return at::zeros({}, problem_.ops().options(at::kDouble)); }

  // The mean squared error on a step's batch. Outside a NoGradGuard, also gathers its gradient.
  at::Tensor Loss(int64_t step) {
    const at::Tensor sum = Zero();
    int64_t count = 0;
    const std::vector<int64_t> batch = Batch(problem_, inputs_.samples(), step);
    ForEachSlice(problem_.ops(), batch, inputs_.tokens(), [&](std::span<const int64_t> slice) {
      const at::Tensor target = problem_.ops().Activations(target_.Gather(slice));
      const bool whole = RunRows(target.size(0)) == target.size(0);
      sum.add_(whole ? Descend(inputs_.Load(slice), inputs_.set(), target)
                     : DescendInRuns(inputs_.Load(slice), target));
      count += target.numel();
    });
    return sum.div_(count);
  }

  // From before `set` to the summed squared error, and back. Overwrites the target.
  at::Tensor Descend(Block::State state, int set, const at::Tensor& target) {
    const at::Tensor output = block_.Advance(std::move(state), set, block_.set_count()).residual;
    // Later layers see each token normalized, so refining weighs its error by its size. AutoRound
    // does not.
    at::Tensor sum = backend_.TakeError(output, target, /*relative=*/!start_.empty());
    if (output.requires_grad()) output.backward(target);
    return sum;
  }

  // A wide MLP's activations for one long sample would take gigabytes.
  int64_t RunRows(int64_t rows) const {
    constexpr int64_t kMostValues = 1 << 24;
    const bool is_wide =
        !problem_.ops().on_device() && rows * block_.sets().back().inputs > kMostValues;
    return MlpRows(is_wide ? std::min<int64_t>(rows, 1024) : rows);
  }

  // The same in less memory. A mixer needs whole samples, but an MLP takes a few rows at a time.
  at::Tensor DescendInRuns(Block::State state, const at::Tensor& target) {
    const auto gate_up = std::ranges::find(block_.sets(), LayerSet::kGateUp, &LayerSet::role);
    if (gate_up == block_.sets().end()) return Descend(std::move(state), inputs_.set(), target);
    const int mlp = std::max<int>(inputs_.set(), gate_up - block_.sets().begin());
    state = block_.Advance(std::move(state), inputs_.set(), mlp);
    const bool onward = state.residual.requires_grad();
    const at::Tensor residual = state.residual.detach().requires_grad_(onward);
    const at::Tensor input = state.input.detach().requires_grad_(onward);
    const int64_t run = RunRows(target.size(0));
    at::Tensor sum = Zero();
    for (int64_t first = 0; first < target.size(0); first += run) {
      const auto rows = [&](const at::Tensor& all) { return all.slice(0, first, first + run); };
      sum.add_(Descend({rows(residual), rows(input), state.tokens}, mlp, rows(target)));
    }
    if (onward) {
      state.residual.mul(residual.grad()).add(state.input.mul(input.grad())).sum().backward();
    }
    return sum;
  }

  std::map<std::string, at::Tensor> Parameters() const {
    std::map<std::string, at::Tensor> tensors;
    for (const auto& [set, tuned] : sets_) {
      for (const auto& [name, tensor] : tuned.matrix->State()) {
        tensors[std::format("{}.{}", set, name)] = tensor;
      }
    }
    return tensors;
  }

  void Save(const fs::path& path) {
    Report(/*all=*/true);
    std::map<std::string, at::Tensor> tensors = Parameters();
    tensors.merge(SetTensors(start_));
    tensors[kStepTensor] = at::tensor(step_, at::kLong);
    tensors["first_loss"] = at::tensor(first_loss_, at::kDouble);
    SaveTensors(path, tensors);
  }

  void Restore(const fs::path& path) {
    const TensorIndex saved = ReadSafetensorsIndex(path);
    for (const auto& [name, tensor] : Parameters()) tensor.copy_(LoadTensor(saved.at(name)));
    reported_ = step_ = ReadValues<int64_t>(saved.at(kStepTensor)).at(0);
    first_loss_ = ReadValues<double>(saved.at("first_loss")).at(0);
  }

  const TuningProblem& problem_;
  const QuantizedSets& start_;
  Monitor& monitor_;
  const Backend& backend_;
  Block block_;
  StoredStates inputs_;
  TensorParts target_;
  std::map<int, TunedSet> sets_;
  int64_t step_ = 0;
  Readings losses_;
  int64_t reported_ = 0;
  double first_loss_ = 0;
};

}  // namespace

QuantizedSets SignRound(const TuningProblem& problem, Monitor& monitor) {
  return Descent(problem, {}, monitor).Run();
}

QuantizedSets Refine(const TuningProblem& problem, const QuantizedSets& start, Monitor& monitor) {
  const auto is_float = [](const auto& set) { return set.second.is_float(); };
  if (std::ranges::all_of(problem.grids, is_float)) return start;
  return Descent(problem, start, monitor).Run();
}

}  // namespace quarry
