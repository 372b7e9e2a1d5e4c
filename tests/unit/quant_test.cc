#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <gmock/gmock.h>

#include "model/cpu/narrow.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "model/tensor_io.h"
#include "quant/cpu/byte_product.h"
#include "quant/cpu/grid_search.h"
#include "quant/cpu/rough_product.h"
#include "quant/cpu/tuned_linear.h"
#include "quant/method.h"
#include "quant/refinement.h"
#include "quant/rounding.h"
#include "quant/stored_states.h"
#include "tests/unit/numeric_testing.h"

namespace quarry {
namespace {

// `rounded`, with the gradient of `exact`.
at::Tensor StraightThrough(const at::Tensor& exact, const at::Tensor& rounded) {
  return rounded.detach().add(exact.sub(exact.detach()));
}

at::Tensor Round(const at::Tensor& x) { return StraightThrough(x, x.round()); }
at::Tensor Half(const at::Tensor& x) { return StraightThrough(x, x.to(at::kHalf).to(at::kFloat)); }

// Passes the gradient at the ends of the range too.
at::Tensor Clamp(const at::Tensor& x, double low, double high) {
  return at::where(x.ge(low).logical_and(x.le(high)), x, x.detach().clamp(low, high));
}

// SignRound's quantizer in plain autograd. `shares` is [outputs, groups, 2].
at::Tensor PlainDequantize(const at::Tensor& weight, const Grid& grid, const at::Tensor& offsets,
                           const at::Tensor& shares) {
  const at::Tensor w = weight.view({weight.size(0), -1, grid.group_size});
  const at::Tensor below = w.amin(2, true).clamp_max(0).neg().mul(shares.narrow(2, 0, 1));
  const at::Tensor above = w.amax(2, true).clamp_min(0).mul(shares.narrow(2, 1, 1));
  const double half = 1 << (grid.bits - 1);
  const at::Tensor scale =
      Half(grid.symmetric ? at::where(above.lt(below), below, above.neg()).div(half)
                          : above.add(below).div(2 * half - 1));
  const at::Tensor zero = grid.symmetric ? w.new_full({1}, half) : Round(below.div(scale));
  const at::Tensor code = Round(w.div(scale).add(offsets.view_as(w))).add(zero);
  return Clamp(code, 0, 2 * half - 1).sub(zero).mul(scale).view_as(weight);
}

class Kernels : public OnEachTarget {};
QUARRY_ON_EACH_TARGET(Kernels);

TEST_P(Kernels, RoundAndStepAsAutogradDoes) {
  constexpr float kRate = 0.01F;
  for (const int bits : {2, 3, 4, 8}) {
    for (const Grid grid : {Grid{bits, 32, true}, Grid{bits, 96, false}}) {
      SCOPED_TRACE(testing::Message() << bits << " bits, symmetric " << grid.symmetric);
      const at::Tensor weight = at::randn({24, 192});
      Rounding rounding(weight, grid);
      const at::Tensor own_shares = rounding.State().at("ranges").narrow(2, 2, 2);
      const at::Tensor own_offsets = rounding.State().at("offsets");
      const at::Tensor offsets = own_offsets.uniform_(-0.5, 0.5).clone().requires_grad_();
      const at::Tensor shares = own_shares.uniform_(0.6, 0.95).clone().requires_grad_();
      const at::Tensor expected = PlainDequantize(weight, grid, offsets, shares);

      const at::Tensor found = weight.clone();
      rounding.Dequantize(found);
      EXPECT_TRUE(found.equal(expected));
      EXPECT_TRUE(rounding.Encode().Dequantize().equal(expected));

      const at::Tensor gradient = at::randn(weight.sizes());
      gradient.select(1, 5).zero_();
      expected.backward(gradient);
      rounding.Step(gradient, 25, 50, found);
      EXPECT_TRUE(own_offsets.equal(offsets.sub(offsets.grad().sign().mul(kRate))));
      EXPECT_TRUE(own_shares.equal(shares.sub(shares.grad().sign().mul(kRate))));
      EXPECT_TRUE(found.equal(PlainDequantize(weight, grid, own_offsets, own_shares)));
    }
  }
}

TEST_P(Kernels, BalancedGridsWithAShortLastGroupRoundAndStepAsAutogradDoes) {
  const Grid grid{.bits = 3, .group_size = 40, .balanced = true};
  const at::Tensor weight = at::randn({24, 96});
  Rounding rounding(weight, grid);
  const at::Tensor own_shares = rounding.State().at("ranges").narrow(2, 2, 2);
  const at::Tensor shares = own_shares.uniform_(0.6, 0.95).clone().requires_grad_();
  const at::Tensor w = InGroups(weight, grid.group_size);
  const at::Tensor extremes = at::cat({w.amin(2, true).neg(), w.amax(2, true)}, 2).clamp_min(0);
  const at::Tensor scale = Half(extremes.mul(shares).amax(2, true).div(3));
  const at::Tensor expected =
      Clamp(Round(w.div(scale)), -3, 3).mul(scale).flatten(1).slice(1, 0, 96);
  EXPECT_TRUE(rounding.Encode().Dequantize().equal(expected));
  EXPECT_EQ(rounding.Encode().codes.max().item<int>(), 6);

  const at::Tensor gradient = at::randn(weight.sizes());
  expected.backward(gradient);
  rounding.Step(gradient, 25, 50, weight.clone());
  EXPECT_TRUE(own_shares.equal(shares.sub(shares.grad().sign().mul(0.01F))));
}

TEST_P(Kernels, NarrowFloatsAreLibtorchs) {
  const at::Tensor floats = at::randn({1003}).pow(7);
  for (const auto& [narrow, type] :
       {std::pair(Narrow::kHalf, at::kHalf), {Narrow::kBfloat, at::kBFloat16}}) {
    const at::Tensor shortened = floats.new_empty(floats.sizes(), type);
    const at::Tensor widened = floats.clone();
    const std::span values(widened.data_ptr<float>(), widened.numel());
    Shorten(narrow, values, static_cast<uint16_t*>(shortened.data_ptr()));
    Widen(narrow, static_cast<uint16_t*>(shortened.data_ptr()), values);
    EXPECT_TRUE(shortened.equal(floats.to(type)));
    EXPECT_TRUE(widened.equal(shortened.to(at::kFloat)));
  }
}

TEST_P(Kernels, RoundToTheNearestFloatLevel) {
  for (const Grid grid : {Grid{8, 192, true, Number::kFp8}, Grid{4, 32, true, Number::kMxfp4},
                          Grid{4, 16, true, Number::kNvfp4, 64}}) {
    const at::Tensor weight = at::randn({24, 192}).pow(3).div(10);
    weight[3].zero_();
    const QuantizedMatrix matrix = Rounding(weight, grid).Encode();
    const std::array<float, 256> values = grid.levels().Values();
    const at::Tensor levels = at::tensor(at::ArrayRef<float>(values)).nan_to_num();
    const at::Tensor scales = matrix.scales.repeat_interleave(grid.group_size, 1);
    const at::Tensor least = weight.div(scales).unsqueeze(2).sub(levels).abs().amin(2);
    EXPECT_TRUE(matrix.Dequantize().sub(weight).div(scales).abs().allclose(least, 1e-4, 1e-4));
    EXPECT_LT(RelativeError(matrix.Dequantize(), weight), grid.bits == 8 ? 0.03 : 0.17);
  }
}

QuantizedMatrix Searched(const at::Tensor& weight, const Grid& grid) {
  QuantizedMatrix matrix = EmptyMatrix(weight, grid);
  SearchGrids(grid, weight.const_data_ptr<float>(), matrix.scales.numel(),
              matrix.codes.data_ptr<uint8_t>(), matrix.scales.data_ptr<float>(),
              matrix.zeros.data_ptr<uint8_t>());
  return matrix;
}

TEST_P(Kernels, SearchedGridsBeatPlainRounding) {
  const at::Tensor weight = at::randn({37, 96}).mul(0.05);
  for (const int bits : {2, 3, 4, 8}) {
    for (const Grid& grid : {Grid{bits, 32, true}, Grid{bits, 32, false}, Grid{bits, 16, false}}) {
      const QuantizedMatrix matrix = Searched(weight, grid);
      EXPECT_LT(matrix.codes.max().item<int>(), 1 << bits);
      EXPECT_TRUE(matrix.scales.equal(matrix.scales.to(at::kHalf).to(at::kFloat)));
      EXPECT_LT(RelativeError(matrix.Dequantize(), weight),
                0.98 * RelativeError(Rounding(weight, grid).Encode().Dequantize(), weight))
          << bits;
    }
  }
}

TEST_P(Kernels, SearchedGridsKeepGroupsThatLieOnOneSideOfZero) {
  at::Tensor weight = at::randn({5, 32}).abs().add(1);
  weight[0].fill_(0.3);
  weight[1].neg_();
  weight[2].zero_();
  weight[3].mul_(1e-30);
  weight[4].fill_(65000);
  for (const bool symmetric : {true, false}) {
    const at::Tensor found = Searched(weight, {4, 32, symmetric}).Dequantize();
    EXPECT_LT(RelativeError(found[0], weight[0]), 1e-3);
    EXPECT_LT(RelativeError(found[1], weight[1]), 0.08);
    EXPECT_EQ(found.slice(0, 2, 4).abs().max().item<float>(), 0);
    EXPECT_LT(RelativeError(found[4], weight[4]), 1e-3);
  }
}

TEST(Minifloat, AgreesWithLibtorch) {
  for (int code = 0; code < 256; ++code) {
    const float value = c10::Float8_e4m3fn(code, c10::Float8_e4m3fn::from_bits());
    ASSERT_EQ(std::isnan(kE4M3.Decode(code)), std::isnan(value));
    if (std::isnan(value) || value == 0) continue;
    EXPECT_EQ(kE4M3.Decode(code), value);
    EXPECT_EQ(kE4M3.Encode(value), code);
    EXPECT_EQ(kE4M3.Round(value * 0.96F), static_cast<float>(c10::Float8_e4m3fn(value * 0.96F)));
  }
}

TEST_P(Kernels, RefinementUndoesWrongCodesAndScales) {
  for (const Grid grid : {Grid{2, 32, true}, Grid{4, 96, false}}) {
    const QuantizedMatrix wanted = Rounding(at::randn({24, 192}), grid).Encode();
    QuantizedMatrix start{grid, wanted.codes.clone(), wanted.scales.mul(1.02), wanted.zeros};
    start.codes.select(1, 7).bitwise_xor_(1);
    Refinement refinement(start);
    const at::Tensor found = start.Dequantize();
    const double before = RelativeError(found, wanted.Dequantize());
    for (int step = 0; step < 200; ++step) {
      // The noise stands for that of a batch.
      const at::Tensor noise = at::randn(found.sizes()).mul(wanted.scales.abs().mean()).mul(0.2);
      refinement.Step(found.sub(wanted.Dequantize()).add(noise), step, 200, found);
    }
    EXPECT_TRUE(found.equal(refinement.Encode().Dequantize()));
    EXPECT_LT(RelativeError(found, wanted.Dequantize()), before / 2);
  }
}

TEST_P(Kernels, ByteProductsSurviveOutliers) {
  const at::Tensor gradient = at::randn({150, 70});
  const at::Tensor input = at::randn({150, 45});
  const at::Tensor weight = at::randn({70, 45});
  // A token, a gradient's channel and an input's channel, each far above the rest. The token's
  // input is small, so that the other tokens still matter.
  gradient.select(0, 0).mul_(3000);
  input.select(0, 0).div_(3000);
  gradient.select(1, 3).mul_(500);
  weight.select(0, 3).div_(500);
  input.select(1, 7).mul_(500);

  const ByteRows bytes(gradient, ChannelSteps(gradient, 150));
  for (const at::Tensor& layout : {weight, weight.t().contiguous().t()}) {
    const at::Tensor product = bytes.Times(ByteMatrix(layout, ChannelSteps(gradient, 150)));
    EXPECT_LT(RelativeError(product.slice(0, 1), gradient.mm(weight).slice(0, 1)), 0.03);
    EXPECT_LT(RelativeError(product[0], gradient.mm(weight)[0]), 0.03);
  }
  const at::Tensor sum = weight.clone();
  bytes.TransposedTimes(input, sum, /*add=*/false);
  bytes.TransposedTimes(input, sum, /*add=*/true);
  const at::Tensor expected = gradient.t().mm(input).mul(2);
  EXPECT_LT(RelativeError(sum.slice(0, 4).slice(1, 8), expected.slice(0, 4).slice(1, 8)), 0.03);
  EXPECT_LT(RelativeError(sum, expected), 0.03);
}

TEST_P(Kernels, RoughProductsOfSmallBytesAreExact) {
  for (const auto [rows, columns, depth] : {std::array{1, 1, 1}, {53, 70, 129}, {96, 128, 1100}}) {
    const at::Tensor left = at::randint(-kRoughLimit, kRoughLimit + 1, {rows, depth}, at::kInt);
    const at::Tensor right =
        at::randint(-kRoughLimit, kRoughLimit + 1, {depth, columns}, at::kChar);
    for (const bool transposed : {false, true}) {
      const at::Tensor stored = (transposed ? left.t() : left).add(128).to(at::kByte).contiguous();
      const at::Tensor sums = left.new_ones({96, 128});
      MultiplyRoughly({rows, columns, depth, stored.data_ptr<uint8_t>(), stored.size(1), transposed,
                       right.data_ptr<int8_t>(), columns, sums.data_ptr<int32_t>(), 128});
      EXPECT_TRUE(sums.slice(0, 0, rows).slice(1, 0, columns).equal(left.mm(right.to(at::kInt))));
    }
  }
}

TEST_P(Kernels, ShortProductsAreMoreExactThanBfloats) {
  for (const int64_t depth : {33, 1024, 2101}) {
    const at::Tensor x = at::randn({101, depth});
    const at::Tensor weight = at::randn({107, depth});
    x[0].mul_(1e4);
    x.select(1, 5).mul_(300);
    x[1].zero_();
    // Where a sum is at its largest.
    x[2].fill_(1);
    weight[2].fill_(-1);
    const at::Tensor exact = x.mm(weight.t());
    const at::Tensor found = MultiplyInShorts(x, weight);
    const auto narrow = [](const at::Tensor& own) { return own.to(at::kBFloat16).to(at::kFloat); };
    const at::Tensor rough = narrow(x).mm(narrow(weight).t());
    EXPECT_LT(RelativeError(found.slice(0, 1), exact.slice(0, 1)),
              RelativeError(rough.slice(0, 1), exact.slice(0, 1)) / 3);
    EXPECT_LT(RelativeError(found[0], exact[0]), 1e-3);
    EXPECT_LT(RelativeError(found[2], exact[2]), 1e-3);
    EXPECT_EQ(found[1].abs().max().item<float>(), 0);
  }
}

TEST_P(Kernels, TunedProductsFollowTheirWeights) {
  for (const auto& [type, tolerance] : {std::pair(at::kChar, 0.03), {at::kFloat, 1e-5}}) {
    TunedLinear linear(70, 96, type, 50);
    for (int step = 0; step < 2; ++step) {
      const at::Tensor weight = linear.weight().normal_();
      linear.Renew();
      const at::Tensor x = at::randn({200, 96}).requires_grad_();
      const at::Tensor gradient = at::randn({200, 70});
      for (int64_t first = 0; first < 200; first += 100) {
        const at::Tensor y = linear.Apply(x.narrow(0, first, 100));
        const at::Tensor expected = x.narrow(0, first, 100).mm(weight.t());
        EXPECT_LT(RelativeError(y, expected), tolerance);
        EXPECT_LT(RelativeError(y[50], expected[50]), 1e-5) << "a sample's first token";
        y.backward(gradient.narrow(0, first, 100));
      }
      // Six bits of each operand, or seven and eight.
      const double noise = FastProductType() == at::kShort ? 0.05 : 0.03;
      EXPECT_LT(RelativeError(x.grad(), gradient.mm(weight)), noise);
      EXPECT_LT(RelativeError(linear.gradient(), gradient.t().mm(x)), noise);
    }
  }
}

struct Killed {};

// Saves at every chance, and can end the work at one of them.
class TestMonitor final : public Monitor {
 public:
  void ReportProgress(double /*fraction*/, std::optional<double> /*loss*/) override {}
  void Log(std::string_view /*line*/) override {}
  void Note(std::string_view line) override { notes.emplace_back(line); }
  fs::path scratch() const override { return folder_.path(); }

  std::optional<fs::path> saved_state() const override {
    return saves > 0 ? std::optional(scratch() / "state") : std::nullopt;
  }

  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    write(scratch() / "state");
    if (++saves == kill_at) throw Killed();
  }

  std::vector<std::string> notes;
  int saves = 0;
  int kill_at = 0;

 private:
  TempFolder folder_;
};

struct Method {
  const char* name;
  int64_t iterations;
};

class Methods : public testing::TestWithParam<Method> {
 protected:
  TensorParts Store(const std::string& name, const at::Tensor& tensor) const {
    std::vector<StoredTensor> parts;
    for (const at::Tensor& part : tensor.to(kStoredType).split(3)) {
      const fs::path path = folder_.path() / (name + std::to_string(parts.size()));
      SaveTensors(path, {{name, part}});
      parts.push_back(OpenTensorFile(path));
    }
    return TensorParts(parts);
  }

  TuningProblem Problem(const std::vector<int>& sets, const Grid& grid) const {
    TuningProblem problem{.architecture = model_.architecture,
                          .load = model_.loader(),
                          .load_rows =
                              [this](const std::string& name, int64_t first, int64_t count) {
                                return model_.tensors.at(name).slice(0, first, first + count);
                              },
                          .hidden = Store("hidden", x_),
                          .clean = Store("clean", x_),
                          .target = Store("target", model_.MakeBlock(PlainOps()).Forward(x_)),
                          .iterations = GetParam().iterations,
                          .batch_size = 4};
    for (const int set : sets) problem.grids[set] = grid;
    return problem;
  }

  static QuantizedSets Solve(std::string_view method, const TuningProblem& problem) {
    TestMonitor monitor;
    if (method != "rtn") return TuneBlock(method, problem, monitor);
    QuantizedSets rounded;
    for (const auto& [set, grid] : problem.grids) {
      const LayerSet layers = LayerSets(problem.architecture, problem.unit)[set];
      rounded[set] = Rounding(LoadMatrix(layers, problem.load), grid).Encode();
    }
    return rounded;
  }

  double Error(const QuantizedSets& sets) const {
    Block block = model_.MakeBlock(PlainOps());
    const at::Tensor expected = block.Forward(x_);
    for (const auto& [set, matrix] : sets) block.SetWeight(set, matrix.Dequantize());
    return RelativeError(block.Forward(x_), expected);
  }

  TempFolder folder_;
  RandomModel model_{{.width = 64, .mlp_width = 96, .heads = 4, .kv_heads = 2, .head_width = 16}};
  // Correlated channels, as in a real model: without them no method beats plain rounding.
  at::Tensor x_ = at::randn({8, 48, 12}).matmul(at::randn({12, 64})).div(4);
};

INSTANTIATE_TEST_SUITE_P(Tuned, Methods,
                         testing::Values(Method{"autoround", 40}, Method{"gptq", 0},
                                         Method{"refit", 0}, Method{"refit", 20}),
                         [](const auto& test) {
                           return test.param.name + std::to_string(test.param.iterations);
                         });

TEST_P(Methods, BeatPlainRoundingWithAnySetsLeftInFloat) {
  for (const std::vector<int>& sets : {std::vector{0, 1, 2, 3}, {2, 3}, {0}, {3}}) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      TuningProblem problem = Problem(sets, {3, 32, type == at::kFloat});
      problem.product_type = type;
      const QuantizedSets tuned = Solve(GetParam().name, problem);
      EXPECT_EQ(tuned.size(), sets.size());
      // A random MLP's inner channels are hardly correlated, so the last set alone gains little.
      const double gain = sets.front() == 3 ? 0.99 : 0.9;
      EXPECT_LT(Error(tuned), gain * Error(Solve("rtn", problem))) << sets.front() << " " << type;
    }
  }
}

TEST_P(Methods, GoOnFromASavedStateToTheSameCodes) {
  const TuningProblem problem = Problem({0, 1, 2, 3}, {4, 32, true});
  TestMonitor undisturbed;
  const QuantizedSets expected = TuneBlock(GetParam().name, problem, undisturbed);
  // A solver saves four times here, so the first list crosses from solving to steps.
  for (const std::vector<int>& kills :
       {std::vector{1, 3, 4, 5}, {undisturbed.saves / 2 + 1}, {undisturbed.saves}}) {
    TestMonitor monitor;
    for (const int kill_at : kills) {
      if (kill_at > undisturbed.saves) break;
      monitor.kill_at = kill_at;
      EXPECT_THROW(TuneBlock(GetParam().name, problem, monitor), Killed);
    }
    for (const auto& [set, matrix] : TuneBlock(GetParam().name, problem, monitor)) {
      EXPECT_TRUE(matrix.Dequantize().equal(expected.at(set).Dequantize()));
    }
    EXPECT_EQ(monitor.saves, undisturbed.saves) << "work was repeated";
  }
}

TEST_P(Methods, KeepZerosAndStayFinite) {
  model_.tensors.at("model.layers.0.self_attn.o_proj.weight").zero_();
  model_.tensors.at("model.layers.0.mlp.gate_proj.weight")[1].zero_();
  model_.tensors.at("model.layers.0.mlp.gate_proj.weight")[2].narrow(0, 32, 32).zero_();
  for (const bool symmetric : {true, false}) {
    for (const char* method : {"rtn", GetParam().name}) {
      const QuantizedSets sets = Solve(method, Problem({0, 1, 2, 3}, {4, 32, symmetric}));
      for (const auto& [set, matrix] : sets)
        EXPECT_TRUE(matrix.scales.isfinite().all().item<bool>());
      EXPECT_FALSE(sets.at(1).Dequantize().any().item<bool>());
      EXPECT_FALSE(sets.at(2).Dequantize()[1].any().item<bool>());
      EXPECT_FALSE(sets.at(2).Dequantize()[2].narrow(0, 32, 32).any().item<bool>());
    }
  }
}

TEST_P(Methods, DoAsWellInTheSmallestSlices) {
  x_ = at::randn({4, 300, 12}).matmul(at::randn({12, 64})).div(4);
  for (const std::vector<int>& sets : {std::vector{0, 1, 2, 3}, {3}}) {
    const TuningProblem problem = Problem(sets, {3, 32, true});
    const double usual = Error(Solve(GetParam().name, problem));
    SetFrugal(true);
    const QuantizedSets frugal = Solve(GetParam().name, problem);
    SetFrugal(false);
    EXPECT_NEAR(Error(frugal), usual, 0.05 * usual);
  }
}

TEST_P(Methods, BeatPlainRoundingOnFloatGrids) {
  for (const Grid grid :
       {Grid{4, 32, true, Number::kMxfp4}, Grid{4, 16, true, Number::kNvfp4, 1024}}) {
    const TuningProblem problem = Problem({0, 1, 2, 3}, grid);
    EXPECT_LT(Error(Solve(GetParam().name, problem)), 0.9 * Error(Solve("rtn", problem)));
  }
}

TEST_P(Methods, BeatPlainRoundingInADeltaNet) {
  Architecture shapes = model_.architecture;
  shapes.mixing = {Mixing::kDelta};
  shapes.delta = {2, 4, 16, 16, 4};
  model_ = RandomModel(shapes);
  const TuningProblem problem = Problem({0, 1}, {3, 32, true});
  EXPECT_LT(Error(Solve(GetParam().name, problem)), 0.9 * Error(Solve("rtn", problem)));
}

TEST_P(Methods, TuneExpertsOneByOneAndGoOnBetweenThem) {
  Architecture shapes = model_.architecture;
  shapes.experts = {.count = 3, .active = 2, .width = 32, .shared_width = 64};
  model_ = RandomModel(shapes);
  TuningProblem problem = Problem({0, 1, 2, 3, 4, 5, 6, 7}, {3, 32, true});
  problem.unit = {0, Unit::kExperts};
  const auto added = [&](const QuantizedLayers& layers) {
    const TensorLoader load = [&](const std::string& name) {
      const auto found = layers.find(name.substr(0, name.rfind('.')));
      return found == layers.end() ? model_.tensors.at(name) : DequantizeRows(found->second, 0, 64);
    };
    return Mixture(model_.architecture, 0, load, CpuOps(), at::kFloat).Forward(x_).sub(x_);
  };
  TestMonitor undisturbed;
  const QuantizedLayers tuned = Quantize(GetParam().name, problem, undisturbed);
  EXPECT_LT(RelativeError(added(tuned), added({})),
            0.9 * RelativeError(added(Quantize("rtn", problem, undisturbed)), added({})));

  TestMonitor monitor;
  monitor.kill_at = 2;
  EXPECT_THROW(Quantize(GetParam().name, problem, monitor), Killed);
  EXPECT_TRUE(Quantize(GetParam().name, problem, monitor) == tuned);
  EXPECT_EQ(monitor.saves, 4);
}

class Solved : public Methods {};
INSTANTIATE_TEST_SUITE_P(Tuned, Solved, testing::Values(Method{"gptq", 0}, Method{"refit", 0}),
                         [](const auto& test) { return test.param.name; });

TEST_P(Solved, DampASingularHessianAndSaySo) {
  const auto note = [&] {
    TestMonitor monitor;
    const QuantizedSets sets = TuneBlock(GetParam().name, Problem({0}, {4, 32, true}), monitor);
    EXPECT_LT(Error(sets), 0.1);
    return monitor.notes.empty() ? "" : monitor.notes.front();
  };
  EXPECT_EQ(note(), "");
  const at::Tensor all = x_;
  x_ = all.select(0, 0).select(0, 0).expand_as(all).contiguous();
  EXPECT_THAT(note(), testing::HasSubstr("the same for nearly every token"));
  x_ = all.narrow(1, 0, 4).contiguous();
  EXPECT_THAT(note(), testing::HasSubstr("64 inputs but saw 32 tokens"));
  (x_ = all).select(2, 5).zero_();
  EXPECT_THAT(note(), testing::HasSubstr("1 of its inputs were always zero"));
}

class Passing : public Methods {};
INSTANTIATE_TEST_SUITE_P(Tuned, Passing,
                         testing::Values(Method{"autoround", 5}, Method{"gptq", 0},
                                         Method{"refit", 0}),
                         [](const auto& test) { return test.param.name; });

TEST_P(Passing, PassOnWhatAForwardPassWouldGive) {
  for (const std::vector<int>& sets : {std::vector{0, 1, 2, 3}, {2, 3}, {0}, {0, 3}}) {
    TuningProblem problem = Problem(sets, {4, 32, true});
    at::Tensor passed;
    problem.pass_on = [&](int64_t /*first*/, const at::Tensor& rows) { passed = rows; };
    Block block = model_.MakeBlock(CpuOps());
    for (const auto& [set, matrix] : Solve(GetParam().name, problem))
      block.SetWeight(set, matrix.Dequantize());
    EXPECT_TRUE(
        passed.equal(AdvanceAsStored(block, block.Begin(x_.to(kStoredType)), 0, 4).residual));
  }
}

}  // namespace
}  // namespace quarry
