#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "model/cpu/attention.h"
#include "model/cpu/kernels.h"
#include "model/mixture.h"
#include "tests/unit/numeric_testing.h"

namespace quarry {
namespace {

using Operation = std::function<at::Tensor(const Ops&, const at::Tensor&)>;

// The output, and the gradient of `x` for a fixed random gradient of the output.
std::pair<at::Tensor, at::Tensor> Differentiate(const Operation& operation, const Ops& ops,
                                                const at::Tensor& x) {
  const at::Tensor leaf = x.clone().requires_grad_();
  const at::Tensor y = operation(ops, leaf);
  at::manual_seed(1);
  y.backward(at::randn(y.sizes()));
  return {y.detach(), leaf.grad()};
}

void ExpectLikePlain(const at::Tensor& x, const Operation& operation, double tolerance = 2e-5) {
  const auto [expected, expected_gradient] = Differentiate(operation, PlainOps(), x);
  const auto [found, gradient] = Differentiate(operation, CpuOps(), x);
  EXPECT_LT(RelativeError(found, expected), tolerance);
  EXPECT_LT(RelativeError(gradient, expected_gradient), tolerance);
}

// One block of each kind.
std::vector<Architecture> OddShapes() {
  const Architecture plain{.width = 52,
                           .mlp_width = 70,
                           .heads = 6,
                           .kv_heads = 2,
                           .head_width = 22,
                           .qk_norm = true,
                           .qkv_bias = true,
                           .output_bias = true,
                           .mlp_bias = true};
  std::vector<Architecture> all(5, plain);
  all[1].gated_attention = true;
  all[2].mixing = {Mixing::kWindowed};
  all[2].window = 5;
  all[2].sandwich_norms = true;
  all[2].activation = Activation::kGelu;
  for (const int i : {3, 4}) {
    all[i].mixing = {Mixing::kDelta};
    all[i].delta = {2, 6, 10, 14, 4, /*interleaved=*/i == 4};
  }
  return all;
}

class Fused : public OnEachTarget {};
QUARRY_ON_EACH_TARGET(Fused);

TEST_P(Fused, NormAndGlu) {
  for (const int64_t width : {2, 30, 64, 102}) {
    const at::Tensor weight = at::randn({width});
    const at::Tensor x = at::randn({9, width});
    ExpectLikePlain(
        x, [&](const Ops& ops, const at::Tensor& in) { return ops.Norm(in, weight, 0.1F); });
    for (const Activation activation :
         {Activation::kSilu, Activation::kGelu, Activation::kSigmoid}) {
      for (const double size : {1, 40}) {
        ExpectLikePlain(x.mul(size), [&](const Ops& ops, const at::Tensor& in) {
          return ops.Glu(in, activation);
        });
      }
    }
  }
}

TEST_P(Fused, AttentionInShortsIsMoreExactThanInBfloats) {
  for (const Heads heads : {Heads{6, 2, 64, 600}, {2, 2, 22, 385}, {2, 1, 256, 900, 450}}) {
    const at::Tensor x =
        at::randn({2 * heads.tokens, (heads.queries + 2 * heads.keys) * heads.width});
    const at::Tensor exact = PlainOps().Attend(x, heads);
    const at::Tensor rough = PlainOps().Attend(x.to(at::kBFloat16).to(at::kFloat), heads);
    EXPECT_LT(RelativeError(AttentionInShorts(x, heads), exact), RelativeError(rough, exact) / 5);
  }
}

TEST_P(Fused, AttentionInShortsSurvivesLargeBiases) {
  const Heads heads{4, 2, 64, 400};
  const at::Tensor x = at::randn({2 * heads.tokens, 8, heads.width});
  // In the second sample, for the first key and its queries.
  x.slice(0, heads.tokens).select(2, 7).select(1, 4).add_(400);
  x.slice(0, heads.tokens).select(2, 9).slice(1, 0, 2).add_(200);
  const at::Tensor rows = x.flatten(1);
  EXPECT_LT(RelativeError(AttentionInShorts(rows, heads), PlainOps().Attend(rows, heads)), 3e-4);
}

TEST_P(Fused, RotateWithAndWithoutHeadNorms) {
  const Heads heads{.queries = 4, .keys = 2, .width = 38, .tokens = 5};
  const at::Tensor angles = at::randn({5, 19});
  for (const at::Tensor& norm : {at::Tensor(), at::randn({6, 38})}) {
    ExpectLikePlain(at::randn({10, 8 * 38}), [&](const Ops& ops, const at::Tensor& x) {
      return ops.Rotate(x, heads, {angles.cos(), angles.sin(), norm, 1e-6F});
    });
  }
}

TEST_P(Fused, AttendAcrossTileEdges) {
  for (const Heads heads : {Heads{1, 1, 8, 2}, Heads{6, 2, 20, 33}, Heads{2, 2, 16, 97},
                            Heads{16, 1, 4, 25}, Heads{6, 2, 8, 130, 40}, Heads{2, 2, 8, 200, 7}}) {
    const at::Tensor qkv =
        at::randn({2 * heads.tokens, (heads.queries + 2 * heads.keys) * heads.width});
    ExpectLikePlain(qkv.mul(2),
                    [&](const Ops& ops, const at::Tensor& x) { return ops.Attend(x, heads); });
  }
}

TEST_P(Fused, ConvolveWithinSamples) {
  const at::Tensor taps = at::randn({4, 37});
  for (const int64_t tokens : {2, 9}) {
    ExpectLikePlain(at::randn({3 * tokens, 50}), [&](const Ops& ops, const at::Tensor& x) {
      return ops.Convolve(x.narrow(1, 0, 37), taps, tokens);
    });
  }
}

TEST_P(Fused, DeltaRuleAcrossChunkEdges) {
  const DeltaShape shape{2, 4, 12, 20};
  // From a state that hardly decays to one that is gone after a token.
  const at::Tensor rates = at::tensor({0.002F, 0.05F, 0.5F, 30.0F});
  for (const int64_t tokens : {3, 64, 150}) {
    const Delta delta{shape, tokens, rates, at::randn({4})};
    const at::Tensor x = at::randn({2 * tokens, 2 * 24 + 80 + 8});
    const Operation rule = [&](const Ops& ops, const at::Tensor& in) {
      return ops.DeltaRule(in, delta);
    };
    ExpectLikePlain(x, rule, 1e-4);
    const auto gates = [&](const Ops& ops) {
      return Differentiate(rule, ops, x).second.slice(1, -8);
    };
    EXPECT_LT(RelativeError(gates(CpuOps()), gates(PlainOps())), 1e-3);
  }
}

TEST_P(Fused, WholeBlocks) {
  for (const Architecture& shapes : OddShapes()) {
    const RandomModel model(shapes);
    ExpectLikePlain(
        at::randn({2, 70, 52}),
        [&](const Ops& ops, const at::Tensor& x) { return model.MakeBlock(ops).Forward(x); }, 5e-5);
  }
}

TEST(Mixture, IsTheWeightedSumOfItsExpertsAsBlocks) {
  Architecture shapes = OddShapes().front();
  shapes.mlp_bias = false;
  shapes.experts = {.count = 9, .active = 3, .renormalize = true, .width = 30, .shared_width = 44};
  const RandomModel model(shapes);
  const at::Tensor x = at::randn({2, 40, 52});
  const at::Tensor rows = x.flatten(0, 1);
  for (const Ops* ops : {&CpuOps(), &PlainOps()}) {
    Mixture mixture(model.architecture, 0, model.loader(), *ops, at::kFloat);
    const Routing routing = mixture.Route(x);
    const at::Tensor expected = rows.clone();
    for (int64_t expert = 0; expert < 10; ++expert) {
      const Block block(model.architecture, {0, Unit::kExpert, expert}, model.loader(), PlainOps(),
                        at::kFloat);
      const at::Tensor added =
          block.Forward(x).sub(x).flatten(0, 1).index_select(0, routing.rows[expert]);
      expected.index_add_(0, routing.rows[expert], added.mul(routing.weights[expert].unsqueeze(1)));
    }
    EXPECT_LT(RelativeError(mixture.Forward(x).flatten(0, 1), expected), 1e-5);
  }
}

TEST_P(Fused, Reductions) {
  const at::Tensor a = at::randn({37}).sub(5);
  const at::Tensor b = at::randn({37});
  const at::Tensor difference = a.clone();
  const RowKernels& kernels = GetRowKernels();
  EXPECT_EQ(kernels.largest(a.data_ptr<float>(), 37), a.max().item<float>());
  EXPECT_NEAR(
      kernels.subtract(a.data_ptr<float>(), b.data_ptr<float>(), 37, difference.data_ptr<float>()),
      a.sub(b).square().sum().item<float>(), 1e-3);
  EXPECT_TRUE(difference.equal(a.sub(b)));
  float sum = 0;
  float weighted = 0;
  kernels.exp_sums(a.data_ptr<float>(), b.data_ptr<float>(), -3, 37, &sum, &weighted);
  EXPECT_NEAR(sum, a.add(3).exp().sum().item<float>(), 1e-4);
  EXPECT_NEAR(weighted, a.add(3).exp().dot(difference).item<float>(), 1e-4);
}

TEST(Attend, RecomputesWeightsThatAreTooManyToKeep) {
  const Heads heads{.queries = 8, .keys = 2, .width = 4, .tokens = 2950};
  ExpectLikePlain(at::randn({heads.tokens, 12 * heads.width}),
                  [&](const Ops& ops, const at::Tensor& x) { return ops.Attend(x, heads); });
}

TEST(Linear, MatchesAcrossTileEdgesInBothPrecisions) {
  for (const auto& [type, tolerance] : {std::pair(at::kFloat, 1e-5), {at::kBFloat16, 5e-3}}) {
    for (const int64_t rows : {1, 530}) {
      const at::Tensor weight = at::randn({600, 5}).to(type);
      ExpectLikePlain(
          at::randn({rows, 5}),
          [&](const Ops& ops, const at::Tensor& x) { return ops.Linear(x, weight); }, tolerance);
    }
  }
}

TEST(Block, GivesTheSameTokenByTokenWithACache) {
  for (const Architecture& shapes : OddShapes()) {
    const RandomModel model(shapes);
    const at::Tensor x = at::randn({3, 11, 52});
    const Block block = model.MakeBlock(CpuOps());
    MixerCache cache{.capacity = 11};
    std::vector<at::Tensor> steps;
    for (const at::Tensor& token : x.split(1, 1)) steps.push_back(block.Forward(token, &cache));
    EXPECT_LT(RelativeError(at::cat(steps, 1), model.MakeBlock(PlainOps()).Forward(x)), 1e-5);
  }
}

TEST(Block, GivesTheSameBitsOnAnyNumberOfThreads) {
  const RandomModel model(
      {.width = 96, .mlp_width = 320, .heads = 4, .kv_heads = 2, .head_width = 16});
  const at::Tensor x = at::randn({3, 200, 96});
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const auto run = [&](int threads) {
      at::set_num_threads(threads);
      return Differentiate(
          [&](const Ops& ops, const at::Tensor& in) {
            return model.MakeBlock(ops, type).Forward(in);
          },
          CpuOps(), x);
    };
    const auto [one, one_gradient] = run(1);
    const auto [three, three_gradient] = run(3);
    EXPECT_TRUE(one.equal(three)) << type;
    EXPECT_TRUE(one_gradient.equal(three_gradient)) << type;
    EXPECT_EQ(at::get_num_threads(), 3);
  }
}

}  // namespace
}  // namespace quarry
