#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include "model/mixture.h"
#include "model/sizes.h"
#include "model/tensor_io.h"
#include "quant/method.h"
#include "quant/rounding.h"
#include "quant/stored_states.h"
#include "tests/unit/tuning_testing.h"

namespace quarry {
namespace {

class Methods : public testing::TestWithParam<Method> {
 protected:
  TuningProblem Problem(const std::vector<int>& sets, const Grid& grid) const {
    return Pose(model_, x_, sets, grid, GetParam().iterations, folder_.path());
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
    std::vector<at::Tensor> passed;
    problem.pass_on = [&](int64_t /*first*/, const at::Tensor& rows) { passed.push_back(rows); };
    Block block = model_.MakeBlock(CpuOps());
    for (const auto& [set, matrix] : Solve(GetParam().name, problem))
      block.SetWeight(set, matrix.Dequantize());
    std::vector<at::Tensor> expected;
    for (const at::Tensor& part : x_.to(kStoredType).split(3)) {
      expected.push_back(AdvanceAsStored(block, block.Begin(part), 0, 4).residual);
    }
    EXPECT_TRUE(at::cat(passed).equal(at::cat(expected)));
  }
}

}  // namespace
}  // namespace quarry
