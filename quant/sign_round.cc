#include "quant/sign_round.h"

#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <format>
#include <numeric>
#include <random>

#include "model/autograd.h"
#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/byte_gradient.h"
#include "quant/rounding.h"
#include "quant/stored_states.h"

namespace quarry {
namespace {

// A layer set whose product goes through its rounded weights, and gathers their gradient.
class TunedSet {
 public:
  TunedSet(const at::Tensor& weight, const Grid& grid, at::ScalarType product_type)
      : rounding_(weight, grid),
        dequantized_(weight.new_empty(weight.sizes())),
        multiplied_(dequantized_.to(product_type)),
        gradient_(weight.new_empty(weight.sizes())),
        anchor_(weight.new_empty({0}).requires_grad_()) {
    Refresh();
  }

  at::Tensor Apply(const at::Tensor& input) {
    // The first tuned set's input has no gradient, yet its backward must run.
    const bool first = !input.requires_grad();
    return Differentiable(first ? anchor_ : input, Multiply(input, multiplied_.t()),
                          [this, input, first](const at::Tensor& output_gradient) {
                            const ByteGradient bytes(output_gradient);
                            bytes.OfWeight(input, gradient_, std::exchange(gathering_, true));
                            return first ? at::Tensor() : bytes.OfInput(dequantized_);
                          });
  }

  void Step(float rate) {
    rounding_.Step(gradient_, rate, dequantized_);
    multiplied_.copy_(dequantized_);
    gathering_ = false;
  }

  // Call after overwriting the parameters.
  void Refresh() {
    rounding_.Dequantize(dequantized_);
    multiplied_.copy_(dequantized_);
  }

  const Rounding& rounding() const { return rounding_; }

 private:
  Rounding rounding_;
  at::Tensor dequantized_;
  // The same tensor, unless products are taken in a narrower type.
  at::Tensor multiplied_;
  at::Tensor gradient_;
  at::Tensor anchor_;
  bool gathering_ = false;
};

// Each step's samples: whole batches from a shuffle, and a new shuffle when too few are left. A
// function of the step alone, so a saved state needs no generator.
std::vector<int64_t> Batch(const TuningProblem& problem, int64_t samples, int64_t step) {
  const int64_t batches = samples / problem.batch_size;
  std::seed_seq seed{problem.seed & 0xFFFFFFFF, problem.seed >> 32,
                     static_cast<uint64_t>(problem.block), static_cast<uint64_t>(step / batches)};
  std::vector<int64_t> order = AllSamples(samples);
  std::ranges::shuffle(order, std::mt19937_64(seed));
  const auto first = order.begin() + step % batches * problem.batch_size;
  return {first, first + problem.batch_size};
}

class Tuner {
 public:
  Tuner(const TuningProblem& problem, Monitor& monitor)
      : problem_(problem),
        monitor_(monitor),
        block_(problem.architecture, problem.block, problem.load, CpuOps(), problem.product_type),
        inputs_(block_, problem.hidden) {
    for (const auto& [set, grid] : problem.grids) {
      block_.SetProduct(set, [this, set](const at::Tensor& x) { return sets_.at(set).Apply(x); });
      sets_.try_emplace(set, LoadMatrix(block_.sets()[set], problem.load), grid,
                        problem.product_type);
    }
    // What precedes the first tuned set never changes.
    inputs_.AdvanceTo(sets_.begin()->first, monitor.scratch());
  }

  QuantizedSets Run() {
    if (const auto saved = monitor_.saved_state()) Restore(*saved);
    while (step_ < problem_.iterations) {
      const double loss = Loss(step_);
      if (step_ == 0) first_loss_ = loss;
      for (auto& [set, tuned] : sets_) tuned.Step(Rate(problem_.grids.at(set)));
      ++step_;
      monitor_.ReportProgress(static_cast<double>(step_) / problem_.iterations, loss);
      monitor_.SaveStateIfDue([this](const fs::path& path) { Save(path); });
    }

    // The rate has decayed to nothing, so the last step is the best in expectation; picking among
    // steps by the loss of different batches would mostly pick a batch. A few large steps can do
    // harm, though, so the first batch is tried again.
    const c10::NoGradGuard no_gradient;
    const double last_loss = Loss(0);
    const bool helped = last_loss <= first_loss_;
    monitor_.Log(std::format("loss {:.3e} -> {:.3e}{}", first_loss_, last_loss,
                             helped ? "" : ", so plain rounding is kept"));
    QuantizedSets result;
    for (const auto& [set, tuned] : sets_) {
      const Rounding& rounding = tuned.rounding();
      result[set] =
          (helped ? rounding : Rounding(rounding.weight(), problem_.grids.at(set))).Encode();
    }
    return result;
  }

 private:
  float Rate(const Grid& grid) const {
    const auto steps = static_cast<double>(problem_.iterations);
    const double first = (grid.bits <= 3 && steps >= 1000 ? 2 : 1) / steps;
    return static_cast<float>(first * (1 - static_cast<double>(step_) / steps));
  }

  // The mean squared error on a step's batch. Outside a NoGradGuard, also gathers its gradient.
  double Loss(int64_t step) {
    const RowKernels& kernels = GetRowKernels();
    double sum = 0;
    int64_t count = 0;
    const std::vector<int64_t> batch = Batch(problem_, inputs_.samples(), step);
    ForEachSlice(batch, inputs_.tokens(), [&](std::span<const int64_t> slice) {
      const at::Tensor output =
          block_.Advance(inputs_.Load(slice), inputs_.set(), block_.set_count()).residual;
      const at::Tensor error = GatherRows(problem_.target, slice).flatten(0, 1).to(at::kFloat);
      std::vector<double> squares(error.size(0));
      ParallelRows(error.size(0), error.size(1), [&, y = View(output), e = View(error)](int64_t i) {
        squares[i] = kernels.subtract(y.Row(i), e.Row(i), e.columns, e.Row(i));
      });
      sum = std::accumulate(squares.begin(), squares.end(), sum);
      count += error.numel();
      TORCH_CHECK(std::isfinite(sum), "the block's output is not finite");
      // The error is the loss's gradient but for a positive factor, which signs do not see.
      if (output.requires_grad()) output.backward(error);
    });
    return sum / static_cast<double>(count);
  }

  std::map<std::string, at::Tensor> Parameters() const {
    std::map<std::string, at::Tensor> tensors;
    for (const auto& [set, tuned] : sets_) {
      tensors[std::format("{}.offsets", set)] = tuned.rounding().offsets();
      tensors[std::format("{}.ranges", set)] = tuned.rounding().ranges();
    }
    return tensors;
  }

  void Save(const fs::path& path) const {
    std::map<std::string, at::Tensor> tensors = Parameters();
    tensors["step"] = at::tensor(step_, at::kLong);
    tensors["first_loss"] = at::tensor(first_loss_, at::kDouble);
    SaveTensors(path, tensors);
  }

  void Restore(const fs::path& path) {
    const TensorIndex saved = ReadSafetensorsIndex(path);
    for (const auto& [name, tensor] : Parameters()) tensor.copy_(LoadTensor(saved.at(name)));
    step_ = ReadValues<int64_t>(saved.at("step")).at(0);
    first_loss_ = ReadValues<double>(saved.at("first_loss")).at(0);
    for (auto& [set, tuned] : sets_) tuned.Refresh();
  }

  const TuningProblem& problem_;
  Monitor& monitor_;
  Block block_;
  StoredStates inputs_;
  std::map<int, TunedSet> sets_;
  int64_t step_ = 0;
  double first_loss_ = 0;
};

}  // namespace

QuantizedSets SignRound(const TuningProblem& problem, Monitor& monitor) {
  return Tuner(problem, monitor).Run();
}

}  // namespace quarry
