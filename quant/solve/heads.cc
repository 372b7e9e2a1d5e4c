#include "quant/solve/heads.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/stack.h>

#include <numeric>
#include <random>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/samples.h"
#include "quant/solve/factor.h"

namespace quarry {
namespace {

constexpr int64_t kProbedTokens = 4096;
constexpr int64_t kWaves = 16;
constexpr double kDamping = 0.3;

// Their outer product is the identity in expectation.
at::Tensor RandomSigns(const Ops& ops, at::IntArrayRef shape, std::mt19937& random) {
  if (ops.on_device()) {
    at::Generator generator = at::globalContext().defaultGenerator(ops.device()).clone();
    generator.set_current_seed(random());
    return at::empty(shape, ops.options(ops.activation_type())).random_(2, generator).sub_(0.5);
  }
  at::Tensor signs = at::empty(shape);
  for (float& sign : std::span(signs.data_ptr<float>(), signs.numel())) {
    sign = static_cast<float>(random() % 2) - 0.5F;
  }
  return signs;
}

// For each head, sums += a * b.
void AddEach(const std::vector<at::Tensor>& a, const at::Tensor& b, const at::Tensor& sums) {
  if (!sums.is_cpu()) {
    sums.baddbmm_(at::stack(a).to(sums.device()), b);
    return;
  }
  ParallelFor(sums.size(0), [&](int64_t head) {
    MultiplyInTask(View(a[head]), View(b[head]), View(sums[head]), /*add=*/true);
  });
}

}  // namespace

at::Tensor HeadHessians(const TuningProblem& problem, Block block) {
  const Architecture& a = problem.architecture;
  const int64_t width = a.mixing[problem.unit.block] == Mixing::kDelta
                            ? std::gcd(a.delta.key_width, a.delta.value_width)
                            : a.head_width;
  const Ops& ops = problem.ops();
  const at::Tensor weight =
      LoadMatrix(block.sets()[0], problem.load, ops.options(WeightType(problem.product_type)));
  at::Tensor qkv;
  block.SetProduct(0, [&](const at::Tensor& input) {
    qkv = ops.Linear(input, weight).requires_grad_();
    return qkv.clone();
  });
  const int64_t samples = problem.hidden.shape()[0];
  const int64_t tokens = problem.hidden.shape()[1];
  std::vector<int64_t> probed = AllSamples(std::min(samples, CeilDiv(kProbedTokens, tokens)));
  for (int64_t& sample : probed) sample *= samples / std::ssize(probed);

  at::Tensor hessians = at::empty({weight.size(0) / width, width, width}, ops.options()).zero_();
  std::mt19937 random(problem.unit.block);
  ForEachSlice(ops, probed, tokens, [&](std::span<const int64_t> slice) {
    const at::Tensor output =
        block.Advance(block.Begin(problem.hidden.Gather(slice)), 0, 2).residual;
    output.backward(RandomSigns(ops, output.sizes(), random));
    const at::Tensor by_head = qkv.grad().to(at::kFloat).unflatten(1, {-1, width}).transpose(0, 1);
    AddEach(by_head.mT().unbind(), by_head, hessians);
  });
  return hessians.cpu();
}

QuantizedMatrix RoundByHeads(const at::Tensor& weight, const Grid& grid, const at::Tensor& hessians,
                             const RoundRows& round) {
  const int64_t heads = hessians.size(0);
  const int64_t width = hessians.size(1);
  // Each head's rows, and what they are to be rounded from, in the order of its factor.
  std::vector<Factor> factors;
  at::Tensor order = at::empty({heads, width}, at::kLong);
  for (int64_t head = 0; head < heads; ++head) {
    order[head] = factors.emplace_back(hessians[head], 0, kDamping).order().add(head * width);
  }
  order = order.to(weight.device());
  const at::Tensor values = weight.index_select(0, order.flatten()).view({heads, width, -1});

  QuantizedMatrix result = EmptyMatrix(weight, grid);
  const int64_t step = CeilDiv(width, kWaves);
  for (int64_t first = 0; first < width; first += step) {
    const int64_t end = std::min(width, first + step);
    const at::Tensor rows = order.slice(1, first, end).flatten();
    const at::Tensor wave = values.slice(1, first, end).flatten(0, 1).contiguous();
    const QuantizedMatrix rounded = round(rows, wave);
    result.codes.index_copy_(0, rows, rounded.codes);
    result.scales.index_copy_(0, rows, rounded.scales);
    result.zeros.index_copy_(0, rows, rounded.zeros);
    if (end == width) break;

    const at::Tensor misses = wave.sub(rounded.Dequantize()).view({heads, end - first, -1});
    std::vector<at::Tensor> shares(heads);
    ParallelFor(heads, [&](int64_t head) {
      // The shifts of the later rows that leave their own terms of the error at zero.
      const at::Tensor later = factors[head].feedback().slice(0, end);
      shares[head] =
          at::linalg_solve_triangular(later.slice(1, end), later.slice(1, first, end),
                                      /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
    });
    AddEach(shares, misses, values.slice(1, end));
  }
  return result;
}

}  // namespace quarry
