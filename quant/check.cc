#include "quant/check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <format>

#include "base/text.h"

namespace quarry {
namespace {

// Of a few roundings to bf16, and of a product in 8 bits.
constexpr double kNarrow = 0.015;
constexpr double kBytes = 0.06;

class Comparison {
 public:
  explicit Comparison(const Backend& backend) : backend_(backend) {}

  std::vector<Difference> Run() {
    CompareRows();
    CompareMixers();
    CompareProducts();
    for (const Grid& grid :
         {Grid{4, 128, true}, Grid{2, 32, false}, Grid{4, 16, true, Number::kNvfp4, 256}}) {
      CompareSteps(grid);
      CompareSolvers(grid);
    }
    return std::move(differences_);
  }

 private:
  using Results = std::map<std::string, at::Tensor>;

  // bf16 holds them, so both sides get the same.
  at::Tensor Random(at::IntArrayRef shape) {
    return at::randn(shape, generator_).to(at::kBFloat16).to(at::kFloat);
  }

  static at::Tensor Activations(const Backend& side, const at::Tensor& x) {
    return side.ops().Activations(x.unsqueeze(0)).clone();
  }

  void Compare(const std::string& name, double allowed,
               const std::function<Results(const Backend&)>& run,
               const Backend& reference = CpuBackend()) {
    const Results found = run(backend_);
    for (const auto& [part, expected] : run(reference)) {
      const at::Tensor miss = found.at(part).cpu().to(at::kFloat).sub(expected);
      differences_.push_back({std::format("{}: {}", name, part),
                              miss.norm().div(expected.to(at::kFloat).norm()).item<double>(),
                              allowed});
    }
  }

  // The gradient's last `gates` columns are far smaller, and so are compared apart.
  void CompareOperation(const std::string& name, const at::Tensor& x,
                        const std::function<at::Tensor(const Ops&, const at::Tensor&)>& operation,
                        int64_t gates = 0) {
    at::Tensor slope;
    Compare(name, kNarrow, [&](const Backend& side) {
      const at::Tensor input = Activations(side, x).requires_grad_();
      const at::Tensor y = operation(side.ops(), input);
      if (!slope.defined()) slope = Random(y.sizes());
      y.backward(Activations(side, slope));
      Results results{{"output", y.detach()}, {"gradient", input.grad()}};
      if (gates > 0) {
        results["strengths' gradient"] = input.grad().slice(1, -2 * gates, -gates);
        results["decays' gradient"] = input.grad().slice(1, -gates);
      }
      return results;
    });
  }

  void CompareRows() {
    for (const int64_t width : {128, 2400}) {
      const at::Tensor x = Random({37, width});
      const at::Tensor other = Random({37, width});
      CompareOperation("norm", x, [&](const Ops& ops, const at::Tensor& in) {
        return ops.Norm(in, other[0].to(ops.device()), 0.1F);
      });
      for (const bool relative : {false, true}) {
        Compare("error", kNarrow, [&](const Backend& side) {
          const at::Tensor target = Activations(side, other.mul(4));
          const at::Tensor sum = side.TakeError(Activations(side, x), target, relative);
          return Results{{"sum", sum}, {"gradient", target}};
        });
      }
    }
    for (const Activation activation :
         {Activation::kSilu, Activation::kGelu, Activation::kSigmoid}) {
      CompareOperation("gate", Random({37, 96}).mul(2), [&](const Ops& ops, const at::Tensor& in) {
        return ops.Glu(in, activation);
      });
    }
  }

  void CompareMixers() {
    constexpr int64_t kTokens = 150;
    for (const Heads& heads : {Heads{4, 2, 64, kTokens}, Heads{4, 1, 256, kTokens, 40}}) {
      const at::Tensor qkv = Random({2 * kTokens, (heads.queries + 2 * heads.keys) * heads.width});
      const at::Tensor angles = Random({kTokens, 32});
      const at::Tensor norm = Random({heads.queries + heads.keys, heads.width});
      CompareOperation("rope", qkv, [&](const Ops& ops, const at::Tensor& in) {
        const at::Device device = ops.device();
        return ops.Rotate(in, heads,
                          {angles.cos().to(device), angles.sin().to(device),
                           heads.window > 0 ? norm.to(device) : at::Tensor(), 1e-6F});
      });
      CompareOperation("attention", qkv,
                       [&](const Ops& ops, const at::Tensor& in) { return ops.Attend(in, heads); });
    }
    const at::Tensor taps = Random({4, 40});
    CompareOperation("convolution", Random({2 * kTokens, 56}),
                     [&](const Ops& ops, const at::Tensor& in) {
                       return ops.Convolve(in.narrow(1, 0, 40), taps.to(ops.device()), kTokens);
                     });

    const DeltaShape shape{2, 4, 128, 128};
    // From a state that hardly decays to one that is gone after a token.
    const at::Tensor rates = at::tensor({0.002F, 0.05F, 0.5F, 30.0F});
    const at::Tensor biases = Random({4});
    // Keys that are alike, as after silu, make tokens overwrite each other.
    const at::Tensor x =
        Random({2 * kTokens, 2 * shape.keys() + shape.values() + 8}).add(1).to(at::kBFloat16);
    const auto rule = [&](const Ops& ops, const at::Tensor& in) {
      return ops.DeltaRule(in, {shape, kTokens, rates.to(ops.device()), biases.to(ops.device())});
    };
    CompareOperation("delta rule", x, rule, shape.value_heads);
  }

  // Large enough for FP8, and with tokens that dwarf the others. The CPU's own bytes would be no
  // reference.
  void CompareProducts() {
    constexpr int64_t kRows = 2048;
    const at::Tensor weight = Random({1040, 1024});
    const at::Tensor x = Random({kRows, weight.size(1)});
    const at::Tensor slope = Random({kRows, weight.size(0)});
    x.slice(0, 0, {}, kRows / 2).mul_(32);
    Compare(
        "tuned product", kBytes,
        [&](const Backend& side) {
          const auto linear = side.MakeLinear(
              {weight.size(0), weight.size(1), kRows / 2, side.product_type(), true});
          linear->weight().copy_(weight);
          linear->Renew(1);
          const at::Tensor input = Activations(side, x).requires_grad_();
          const at::Tensor y = linear->Apply(input);
          y.backward(Activations(side, slope));
          return Results{{"output", y.detach()},
                         {"gradient", input.grad()},
                         {"weights' gradient", linear->gradient()}};
        },
        Backend(PlainOps(), at::kFloat));
    Compare("Hessian", 1e-4, [&](const Backend& side) {
      const at::Tensor hessian = weight.new_ones({200, 200}, side.ops().options());
      side.AddToHessian(Activations(side, x.narrow(1, 0, 200)), hessian);
      return Results{{"sum", hessian.tril()}};
    });
  }

  // Here and below, the last group is short. A few ties may fall the other way.
  void CompareSteps(const Grid& grid) {
    const at::Tensor weight = Random({40, 352});
    const at::Tensor gradients = Random({3, 40, 352});
    const QuantizedMatrix start = CpuBackend().MakeRounding(weight, grid)->Encode();
    for (const bool refine : {false, true}) {
      if (refine && grid.is_float()) break;
      Compare(refine ? "refining steps" : "signed steps", kNarrow, [&](const Backend& side) {
        const at::Device device = side.ops().device();
        const auto matrix = refine ? side.MakeRefinement(start.To(device))
                                   : side.MakeRounding(weight.to(device), grid);
        const at::Tensor dequantized = Activations(side, weight);
        for (int step = 0; step < 3; ++step)
          matrix->Step(Activations(side, gradients[step]), step, 5, dequantized);
        return Results{{"weights", dequantized}, {"codes", matrix->Encode().Dequantize()}};
      });
    }
  }

  // One tie changes all that follows in its row, so what counts is how good the result is.
  void CompareSolvers(const Grid& grid) {
    const at::Tensor weight = Random({70, 352});
    const at::Tensor x = Random({500, 352}).add(Random({500, 40}).mm(Random({40, 352})));
    const at::Tensor hessian = x.t().mm(x);
    Compare("solver", kNarrow, [&](const Backend& side) {
      const at::Tensor own = weight.to(side.ops().device());
      const auto factor = [&](int64_t group) {
        return Factor(hessian.to(own.device()).clone(), group, 0.01);
      };
      const auto error = [&](const QuantizedMatrix& matrix) {
        return x.mm(matrix.Dequantize().cpu().sub(weight).t()).norm();
      };
      return Results{{"fit", factor(0).Solve(own)},
                     {"fixed grids", error(side.RoundOnFixedGrids(own, grid, factor(0)))},
                     {"searched grids",
                      error(side.RoundOnSearchedGrids(own, own, grid, factor(grid.group_size)))}};
    });
  }

  const Backend& backend_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
  std::vector<Difference> differences_;
};

}  // namespace

std::vector<Difference> CompareWithCpu(const Backend& backend) { return Comparison(backend).Run(); }

void CheckBackend(const Backend& backend) {
  if (!backend.ops().on_device()) return;
  std::vector<std::string> wrong;
  for (const auto& [name, found, allowed] : CompareWithCpu(backend)) {
    // Written so that NaN fails.
    if (!(found <= allowed)) wrong.push_back(std::format("{} (off by {:.2g})", name, found));
  }
  if (wrong.empty()) return;
  throw std::runtime_error(std::format("{} computes other results than the CPU: {}",
                                       backend.ops().device().str(), Join(wrong)));
}

}  // namespace quarry
