#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <gmock/gmock.h>

#include "model/cpu/narrow.h"
#include "model/cpu/short_operand.h"
#include "model/tensor_io.h"
#include "quant/cpu/byte_linear.h"
#include "quant/cpu/byte_product.h"
#include "quant/cpu/grid_search.h"
#include "quant/cpu/rough_product.h"
#include "quant/method.h"
#include "quant/refinement.h"
#include "quant/rounding.h"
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

    const ShortOperand rounded(View(weight));
    const at::Tensor few = rounded.Multiply(x.slice(0, 1, 8));
    EXPECT_LT(RelativeError(few, exact.slice(0, 1, 8)),
              RelativeError(rough.slice(0, 1, 8), exact.slice(0, 1, 8)) / 3);
    EXPECT_TRUE(few.equal(rounded.Multiply(x).slice(0, 1, 8)));

    // The large channel hides the errors of all others unless its weights are small.
    const at::Tensor quiet = weight.clone();
    quiet.select(1, 5).div_(300);
    const auto error = [&](const auto& multiply) {
      return RelativeError(multiply(x, quiet).slice(0, 3), x.mm(quiet.t()).slice(0, 3));
    };
    EXPECT_LT(error(MultiplyInFineShorts), error(MultiplyInShorts) / 2);
    const at::Tensor ones = at::ones({96, depth});
    EXPECT_LT(RelativeError(MultiplyInFineShorts(ones, -ones), ones.mm(-ones.t())), 1e-3);
  }
}

TEST_P(Kernels, TunedProductsFollowTheirWeights) {
  for (const auto& [type, tolerance] : {std::pair(at::kChar, 0.03), {at::kFloat, 1e-5}}) {
    ByteLinear linear({70, 96, 50, type, /*coarse=*/type == at::kChar});
    for (int step = 0; step < 2; ++step) {
      const at::Tensor weight = linear.weight().normal_();
      linear.Renew(step);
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

}  // namespace
}  // namespace quarry
