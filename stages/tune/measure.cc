#include "stages/tune/measure.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <format>
#include <numeric>

#include "model/cpu/parallel.h"
#include "stages/device.h"

namespace quarry {
namespace {

constexpr int64_t kRows = 16;
constexpr int64_t kTokens = 256;
constexpr int64_t kLossPoints = 40;
constexpr int64_t kBandRows = 512;

// With * for an expert's number.
std::string Kind(std::string name) {
  const size_t found = name.find(kRoutedPart);
  if (found == std::string::npos) return name;
  const size_t number = found + kRoutedPart.size();
  return name.replace(number, name.find('.', number) - number, "*");
}

void MeasureWeights(const TuningProblem& problem, const QuantizedLayers& layers, JobContext& job) {
  // The squares of the errors, and of the weights.
  std::map<std::string, std::pair<double, double>> sums;
  for (const auto& [name, layer] : layers) {
    const int64_t first = layer.outputs / 2 / kRows * kRows;
    const at::Tensor rows = DequantizeRows(layer, first, kRows);
    const at::Tensor source =
        problem.load_rows(problem.WeightName({name}), first, kRows).to(at::kFloat);
    auto& [error, size] = sums[Kind(name)];
    error += rows.sub_(source).square_().sum().item<double>();
    size += source.square().sum().item<double>();
  }
  for (const auto& [name, sum] : sums) {
    if (sum.second > 0) job.SetMetric("weight_error/" + name, std::sqrt(sum.first / sum.second));
  }
}

// A band at a time, so that no whole matrix is dequantized.
at::Tensor Product(const Ops& ops, const at::Tensor& input, const LayerSet& set,
                   const QuantizedLayers& layers) {
  std::vector<at::Tensor> bands;
  for (const Layer& layer : set.layers) {
    for (int64_t first = 0; first < layer.outputs; first += kBandRows) {
      const at::Tensor band = DequantizeForJob(layers.at(layer.name), first, kBandRows);
      bands.push_back(ops.Linear(input, band.to(ops.activation_type())));
    }
  }
  return at::cat(bands, 1);
}

void MeasureBlock(const TuningProblem& problem, const QuantizedLayers& layers, JobContext& job) {
  const auto start = [](const TensorParts& all) { return all.Load(0, 1).slice(1, 0, kTokens); };
  const Ops& ops = problem.ops();
  Block block = problem.MakeBlock();
  const at::Tensor input = start(problem.hidden);
  const at::Tensor wanted =
      (problem.target.parts().empty() ? block.Forward(input) : start(problem.target))
          .to(ops.device(), at::kFloat);
  for (const auto& [set, grid] : problem.grids) {
    block.SetProduct(set, [&ops, &layers, own = block.sets()[set]](const at::Tensor& x) {
      return Product(ops, x, own, layers);
    });
  }
  // By token, as the first can be thousands of times the size of the others.
  const at::Tensor errors = block.Forward(input).to(at::kFloat).sub(wanted).square_().sum(2);
  job.SetMetric("block_error",
                errors.div_(wanted.square().sum(2).add_(1e-12)).sqrt_().mean().item<double>());
}

// After a restart, `losses` are those of the last steps only.
void KeepLosses(const std::vector<double>& losses, int64_t steps, JobContext& job) {
  const int64_t count = std::ssize(losses);
  const int64_t stride = CeilDiv(count, kLossPoints);
  for (int64_t first = 0; first < count; first += stride) {
    const int64_t end = std::min(count, first + stride);
    job.SetMetric(std::format("loss/{}", steps - count + end),
                  std::accumulate(losses.begin() + first, losses.begin() + end, 0.0) /
                      static_cast<double>(end - first));
  }
}

}  // namespace

void Measure(const TuningProblem& problem, const QuantizedLayers& layers,
             const std::vector<double>& losses, JobContext& job) {
  MeasureWeights(problem, layers, job);
  // Each expert has a curve and an output of its own, and the head has neither.
  if (problem.unit.span == Unit::kExperts || problem.unit.span == Unit::kHead) return;
  KeepLosses(losses, problem.iterations, job);
  if (!problem.hidden.parts().empty()) MeasureBlock(problem, layers, job);
}

}  // namespace quarry
