#pragma once

#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <map>

#include "model/block.h"

namespace quarry {

// Runs a test once for each instruction set that was compiled and that this CPU has.
class OnEachTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    at::manual_seed(0);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

#define QUARRY_ON_EACH_TARGET(suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& test) { return hwy::TargetName(test.param); })

inline double RelativeError(const at::Tensor& found, const at::Tensor& expected) {
  return found.sub(expected).norm().item<double>() / expected.norm().item<double>();
}

// One block with random weights.
struct RandomModel {
  explicit RandomModel(const Architecture& shapes) : architecture(shapes) {
    at::manual_seed(0);
    architecture.blocks = 1;
    architecture.norm_epsilon = 1e-5F;
    if (architecture.mixing.empty()) architecture.mixing = {Mixing::kFull};
    architecture.has_experts = {architecture.experts.count > 0};
    // Half of the channels turn if attention is gated, as in Qwen3.5.
    const int64_t pairs = architecture.head_width / (architecture.gated_attention ? 4 : 2);
    architecture.rope = {};
    for (int64_t pair = 0; pair < pairs; ++pair) {
      architecture.rope.frequencies.push_back(std::pow(0.7F, static_cast<float>(pair)));
    }
    architecture.window_rope = architecture.rope;
    for (const auto& [name, shape] : ModelTensors(architecture)) {
      tensors[name] = at::randn(shape).mul(0.1).add(name.ends_with("norm.weight") ? 1 : 0);
    }
  }

  TensorLoader loader() const {
    return [this](const std::string& name) { return tensors.at(name); };
  }

  Block MakeBlock(const Ops& ops, at::ScalarType type = at::kFloat) const {
    return {architecture, MainUnits(architecture).front(), loader(), ops, type};
  }

  Architecture architecture;
  std::map<std::string, at::Tensor> tensors;
};

}  // namespace quarry
