#include "model/ends.h"
#include "model/mixture.h"
#include "quant/rounding.h"
#include "quant/sensitivity/step.h"
#include "tests/unit/tuning_testing.h"

namespace quarry {
namespace {

constexpr int64_t kSamples = 48;
constexpr int64_t kTokens = 64;
constexpr Grid kGrid{.bits = 6, .group_size = 32};

struct Case {
  const char* name;
  Architecture architecture;
  const char* device;
};

Architecture Shapes(const ExpertShape& experts, float logit_cap) {
  return {.vocabulary = 2400,
          .width = 64,
          .mlp_width = 96,
          .heads = 4,
          .kv_heads = 2,
          .head_width = 16,
          .experts = experts,
          .logit_cap = logit_cap};
}

class Sensitivity : public testing::TestWithParam<Case> {
 protected:
  // What enters each unit and the head.
  std::vector<at::Tensor> Forward(const RandomModel& model) const {
    std::vector<at::Tensor> all = {x_};
    for (const Unit& unit : MainUnits(a_)) {
      all.push_back(
          unit.span == Unit::kExperts
              ? Mixture(a_, 0, model.loader(), PlainOps(), at::kFloat).Forward(all.back())
              : Block(a_, unit, model.loader(), PlainOps(), at::kFloat).Forward(all.back()));
    }
    return all;
  }

  at::Tensor LogProbabilities(const RandomModel& model) const {
    const RmsNorm norm(a_, model.loader(), a_.final_norm());
    return Logits(a_, norm(Forward(model).back()), model.tensors.at(a_.head()))
        .to(at::kDouble)
        .log_softmax(1);
  }

  double KlOfRounding(const std::vector<LayerSet>& sets) const {
    RandomModel rounded = model_;
    for (const LayerSet& set : sets) {
      for (const Layer& layer : set.layers) {
        at::Tensor& weight = rounded.tensors.at(layer.name + ".weight");
        weight = Rounding(weight, kGrid).Encode().Dequantize();
      }
    }
    const at::Tensor source = LogProbabilities(model_);
    return source.sub(LogProbabilities(rounded)).mul(source.exp()).sum(1).mean().item<double>();
  }

  RandomModel model_{GetParam().architecture};
  const Architecture& a_ = model_.architecture;
  at::Tensor x_ = at::randn({kSamples, kTokens, 64});
};

TEST_P(Sensitivity, PredictsTheKlOfRounding) {
  for (auto& [name, tensor] : model_.tensors) tensor = tensor.to(at::kBFloat16).to(at::kFloat);
  const std::unique_ptr<Backend> backend = OpenBackend(GetParam().device);
  const std::vector<at::Tensor> entering = Forward(model_);
  const std::vector<Unit> units = AllUnits(a_);
  TensorParts gradient;
  TestMonitor monitor;
  for (size_t u = units.size(); u-- > 0;) {
    const TempFolder folder(monitor.scratch());
    BackwardStep step{.problem = Pose(model_, entering[u], {}, {}, 0, folder.path()),
                      .gradient = gradient,
                      .grids = {kGrid}};
    step.problem.unit = units[u];
    step.problem.backend = backend.get();
    const at::Tensor back = x_.clone();
    step.pass_back = [&](int64_t first, const at::Tensor& rows) {
      back.flatten(0, 1).narrow(0, first * kTokens, rows.size(0)).copy_(rows);
    };
    const Sensitivities plain = StepBack(step, monitor);
    gradient = Store(monitor.scratch() / std::format("gradient-{}-", u), back);
    step.feedback = true;
    const Sensitivities fed_back = StepBack(step, monitor);

    const std::vector<LayerSet> sets = LayerSets(a_, units[u]);
    ASSERT_EQ(plain.size(), sets.size());
    for (const auto& [set, kl] : plain) {
      SCOPED_TRACE(sets[set].layers[0].name);
      EXPECT_NEAR(kl.at(0) / KlOfRounding({sets[set]}), 1, 0.3);
      EXPECT_LT(fed_back.at(set).at(0), 1.2 * kl.at(0));
    }
  }
  EXPECT_TRUE(monitor.notes.empty());
}

// Every token goes to all experts, as a change of route is nothing that a gradient can foresee.
constexpr ExpertShape kExperts{
    .count = 2, .active = 2, .renormalize = true, .width = 64, .shared_width = 32};

INSTANTIATE_TEST_SUITE_P(Models, Sensitivity,
                         testing::Values(Case{"Dense", Shapes({}, 0), "cpu"},
                                         Case{"CappedOnADevice", Shapes({}, 1), "plain"},
                                         Case{"Experts", Shapes(kExperts, 0), "cpu"}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace quarry
