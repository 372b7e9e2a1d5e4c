// Holds a device against the CPU.

#include <ATen/ops/cat.h>
#include <gmock/gmock.h>

#include "base/error.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/check.h"
#include "quant/importance.h"
#include "tests/unit/test_device.h"
#include "tests/unit/tuning_testing.h"

namespace quarry {
namespace {

TEST(Device, PassesItsCheck) {
  for (const auto& [name, found, allowed] : CompareWithCpu(Device())) {
    std::cout << name << ": " << found << '\n';
    EXPECT_LE(found, allowed) << name;
  }
}

TEST(Device, FailsItsCheckWithAWrongKernel) {
  struct Wrong final : Backend {
    using Backend::Backend;
    void AddToHessian(const at::Tensor& x, const at::Tensor& hessian) const override {
      Backend::AddToHessian(x.slice(0, 1), hessian);
    }
  };
  EXPECT_THAT([] { CheckBackend(Wrong(PlainOps(), at::kFloat)); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("Hessian")));
}

TEST(Device, IsRefusedIfItIsNotThere) {
  for (const char* name : {"cuda:99", "xpu:99", "gpu", "cuda:x"})
    EXPECT_THROW(OpenBackend(name), InputError) << name;
}

Architecture Dense() {
  return {
      .vocabulary = 200, .width = 64, .mlp_width = 96, .heads = 4, .kv_heads = 2, .head_width = 16};
}

Architecture Hybrid() {
  Architecture shapes = Dense();
  shapes.mixing = {Mixing::kDelta};
  shapes.delta = {2, 4, 128, 128, 4};
  return shapes;
}

TEST(Device, ComputesBlocksOfEveryKind) {
  std::vector<Architecture> all = {Dense(), Dense(), Dense(), Hybrid(), Hybrid()};
  all[0].qk_norm = all[0].gated_attention = all[0].qkv_bias = true;
  // No kernel takes these widths.
  all[1] = {.width = 52, .mlp_width = 70, .heads = 6, .kv_heads = 2, .head_width = 22};
  all[2].mixing = {Mixing::kWindowed};
  all[2].window = 5;
  all[2].sandwich_norms = true;
  all[4].delta = {2, 6, 10, 14, 4, /*interleaved=*/true};
  for (const Architecture& shapes : all) {
    const RandomModel model(shapes);
    const at::Tensor x = at::randn({2, 70, shapes.width});
    const at::Tensor expected = model.MakeBlock(CpuOps()).Forward(x);
    const auto error = [&](const Ops& ops, at::ScalarType type) {
      return RelativeError(model.MakeBlock(ops, type).Forward(x).cpu(), expected);
    };
    EXPECT_LT(error(Device().ops(), Device().product_type()), 0.02);
    EXPECT_LT(error(Device().ops().exact(), at::kFloat), 1e-4);
  }
}

class OnDevice : public testing::TestWithParam<Method> {
 protected:
  void Use(const Architecture& shapes, const Unit& unit, int sets, const Grid& grid) {
    model_ = RandomModel(shapes);
    // Correlated channels, as in a real model.
    x_ = at::randn({8, 96, 12}).matmul(at::randn({12, 64})).div(4).add(at::randn({8, 96, 64}), 0.2);
    std::vector<int> all(sets);
    std::iota(all.begin(), all.end(), 0);
    on_cpu_ = Pose(model_, x_, all, grid, GetParam().iterations, folder_.path());
    on_cpu_.unit = unit;
    on_device_ = on_cpu_;
    on_device_.backend = &Device();
    on_device_.product_type = Device().product_type();
  }

  static QuantizedLayers Tune(const TuningProblem& problem, TestMonitor&& monitor = {}) {
    return Quantize(GetParam().name, problem, monitor);
  }

  TensorLoader With(const QuantizedLayers& layers) const {
    return [&](const std::string& name) {
      const auto found = layers.find(name.substr(0, name.rfind('.')));
      return found == layers.end() ? model_.tensors.at(name)
                                   : DequantizeRows(found->second, 0, found->second.outputs);
    };
  }

  at::Tensor Output(const QuantizedLayers& layers) const {
    const Unit& unit = on_cpu_.unit;
    if (unit.span == Unit::kHead) return x_.matmul(With(layers)("lm_head.weight").t());
    if (unit.span == Unit::kExperts)
      return Mixture(model_.architecture, 0, With(layers), CpuOps(), at::kFloat).Forward(x_);
    return Block(model_.architecture, unit, With(layers), CpuOps(), at::kFloat).Forward(x_);
  }

  void ExpectAsGood(const QuantizedLayers& found, const QuantizedLayers& on_cpu) const {
    const double expected = RelativeError(Output(on_cpu), Output({}));
    EXPECT_NEAR(RelativeError(Output(found), Output({})), expected, 0.06 * expected);
  }

  void ExpectLikeCpuAndRepeatable() const {
    const QuantizedLayers found = Tune(on_device_);
    ExpectAsGood(found, Tune(on_cpu_));
    EXPECT_TRUE(Tune(on_device_) == found);
  }

  TempFolder folder_;
  RandomModel model_{Dense()};
  at::Tensor x_;
  TuningProblem on_cpu_;
  TuningProblem on_device_;
};

INSTANTIATE_TEST_SUITE_P(Methods, OnDevice,
                         testing::Values(Method{"autoround", 30}, Method{"gptq", 0},
                                         Method{"refit", 0}, Method{"refit", 12}),
                         [](const auto& test) {
                           return test.param.name + std::to_string(test.param.iterations);
                         });

TEST_P(OnDevice, TunesADenseBlockOnEveryKindOfGrid) {
  for (const Grid& grid : {Grid{3, 32, true}, Grid{4, 64, false}, Grid{4, 32, true, Number::kMxfp4},
                           Grid{8, 96, true, Number::kFp8}}) {
    SCOPED_TRACE(grid.bits);
    Use(Dense(), {}, 4, grid);
    ExpectLikeCpuAndRepeatable();
  }
}

TEST_P(OnDevice, TunesADeltaNet) {
  Use(Hybrid(), {}, 4, {3, 32, true});
  ExpectLikeCpuAndRepeatable();
}

TEST_P(OnDevice, TunesExperts) {
  Architecture shapes = Dense();
  shapes.experts = {.count = 5, .active = 2, .width = 32, .shared_width = 64};
  Use(shapes, {0, Unit::kExperts}, 12, {3, 32, true});
  ExpectLikeCpuAndRepeatable();
  const auto added = [&](const Ops& ops, at::ScalarType type) {
    return Mixture(model_.architecture, 0, model_.loader(), ops, type).Forward(x_).cpu().sub(x_);
  };
  // A few tokens go to another expert.
  EXPECT_LT(
      RelativeError(added(Device().ops(), Device().product_type()), added(CpuOps(), at::kFloat)),
      0.1);
}

TEST_P(OnDevice, TunesTheHead) {
  Use(Dense(), {0, Unit::kHead}, 1, {4, 32, true});
  ExpectLikeCpuAndRepeatable();
}

TEST_P(OnDevice, DoesAsWellInTheSmallestSlices) {
  Use(Dense(), {}, 4, {3, 32, true});
  SetFrugal(true);
  const QuantizedLayers frugal = Tune(on_device_);
  SetFrugal(false);
  ExpectAsGood(frugal, Tune(on_cpu_));
}

TEST_P(OnDevice, GoesOnFromAStateThatEitherSaved) {
  Use(Dense(), {}, 4, {3, 32, true});
  TestMonitor undisturbed;
  const QuantizedLayers expected = Quantize(GetParam().name, on_device_, undisturbed);
  for (const auto& [first, second] :
       {std::pair(&on_device_, &on_device_), {&on_device_, &on_cpu_}, {&on_cpu_, &on_device_}}) {
    TestMonitor monitor;
    monitor.kill_at = undisturbed.saves / 2 + 1;
    EXPECT_THROW(Quantize(GetParam().name, *first, monitor), Killed);
    const QuantizedLayers found = Quantize(GetParam().name, *second, monitor);
    EXPECT_EQ(monitor.saves, undisturbed.saves) << "work was repeated";
    ExpectAsGood(found, expected);
    EXPECT_TRUE(first != second || found == expected);
  }
}

class PassingOn : public OnDevice {};
INSTANTIATE_TEST_SUITE_P(Methods, PassingOn,
                         testing::Values(Method{"autoround", 3}, Method{"refit", 0}),
                         [](const auto& test) { return test.param.name; });

TEST_P(PassingOn, GivesWhatAForwardPassWould) {
  Use(Dense(), {}, 4, {4, 32, true});
  for (const std::vector<int>& in_float : {std::vector<int>{}, {0, 1}, {0, 1, 2}, {2, 3}}) {
    TuningProblem problem = on_device_;
    for (const int set : in_float) problem.grids.erase(set);
    std::vector<at::Tensor> passed;
    problem.pass_on = [&](int64_t /*first*/, const at::Tensor& rows) { passed.push_back(rows); };
    const QuantizedLayers layers = Tune(problem);
    problem.load = With(layers);
    const Block block = problem.MakeBlock();
    std::vector<at::Tensor> expected;
    for (const at::Tensor& part : x_.to(kStoredType).split(3)) {
      expected.push_back(AdvanceAsStored(block, block.Begin(part), 0, 4).residual);
    }
    EXPECT_TRUE(at::cat(passed).equal(at::cat(expected)));
  }
}

TEST(Device, MeasuresImportance) {
  const RandomModel model(Dense());
  const TempFolder folder;
  TuningProblem problem = Pose(model, at::randn({4, 40, 64}), {0, 1, 2, 3}, {}, 0, folder.path());
  TestMonitor monitor;
  const auto expected = MeasureImportance(problem, monitor);
  problem.backend = &Device();
  for (const auto& [name, found] : MeasureImportance(problem, monitor)) {
    EXPECT_LT(RelativeError(found, expected.at(name)), 0.02) << name;
  }
}

}  // namespace
}  // namespace quarry
