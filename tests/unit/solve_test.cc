#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky.h>

#include "quant/solve/heads.h"
#include "quant/solve/round_matrix.h"
#include "tests/unit/numeric_testing.h"

namespace quarry {
namespace {

constexpr int64_t kInputs = 96;

at::Tensor RandomHessian() {
  const at::Tensor x =
      at::randn({400, kInputs}).mm(at::randn({kInputs, kInputs}).div(10).add(at::eye(kInputs)));
  return x.t().mm(x);
}

// GPTQ as first published, through the inverse Hessian, on the grids that `found` has.
at::Tensor PlainCodes(const at::Tensor& weight, const at::Tensor& hessian, const at::Tensor& order,
                      const QuantizedMatrix& found, const Grid& grid) {
  const at::Tensor w = weight.index_select(1, order).to(at::kDouble);
  const at::Tensor upper = at::linalg_cholesky(
      hessian.index_select(0, order).index_select(1, order).to(at::kDouble).inverse(),
      /*upper=*/true);
  at::Tensor codes = found.codes.clone();
  for (int64_t k = 0; k < kInputs; ++k) {
    const auto column = order[k].item<int64_t>();
    const at::Tensor scale = found.scales.select(1, column / grid.group_size);
    const at::Tensor zero = found.zeros.select(1, column / grid.group_size);
    const at::Tensor code =
        w.select(1, k).div(scale).round().add(zero).clamp(0, (1 << grid.bits) - 1);
    codes.select(1, column).copy_(code);
    w.sub_(w.select(1, k).sub(code.sub(zero).mul(scale)).div(upper[k][k]).outer(upper[k]));
  }
  return codes;
}

class Solver : public OnEachTarget {};
QUARRY_ON_EACH_TARGET(Solver);

TEST_P(Solver, GivesGptqsCodesOnItsOwnGrids) {
  const at::Tensor hessian = RandomHessian();
  const at::Tensor weight = at::randn({70, kInputs});
  for (const Grid grid : {Grid{4, 32, true}, Grid{2, 32, false}}) {
    const Factor free(hessian, 0, 1e-9);
    const QuantizedMatrix fixed = RoundOnFixedGrids(weight, grid, free);
    EXPECT_TRUE(fixed.codes.equal(PlainCodes(weight, hessian, free.order(), fixed, grid)));
    const Factor grouped(hessian, grid.group_size, 1e-9);
    const QuantizedMatrix searched = RoundOnSearchedGrids(weight, weight, grid, grouped);
    EXPECT_TRUE(searched.codes.equal(PlainCodes(weight, hessian, grouped.order(), searched, grid)));

    const auto error = [&](const QuantizedMatrix& matrix) {
      const at::Tensor miss = matrix.Dequantize().sub(weight);
      return miss.mm(hessian).mul(miss).sum().item<float>();
    };
    EXPECT_LT(error(searched), error(fixed));
  }
}

TEST(Heads, RowsMakeUpForEachOther) {
  at::manual_seed(0);
  const Grid grid{4, 32, true};
  const Factor factor(RandomHessian(), grid.group_size, 0.01);
  const at::Tensor weight = at::randn({3 * 20, kInputs});
  // Each head feels five directions much more than the others.
  const at::Tensor felt = at::randn({3, 5, 20});
  const at::Tensor hessians = felt.mT().bmm(felt).add(at::eye(20));
  const auto error = [&](const QuantizedMatrix& matrix) {
    const at::Tensor miss = matrix.Dequantize().sub(weight).view({3, 20, kInputs});
    return hessians.bmm(miss).mul(miss).sum().item<float>();
  };
  const auto round = [&](const at::Tensor& /*rows*/, const at::Tensor& values) {
    return RoundOnSearchedGrids(values, values, grid, factor);
  };
  EXPECT_LT(error(RoundByHeads(weight, grid, hessians, round)), 0.6 * error(round({}, weight)));
}

TEST(Factor, SolvesWithTheHessian) {
  at::manual_seed(0);
  const at::Tensor hessian = RandomHessian();
  const at::Tensor rows = at::randn({300, kInputs});
  EXPECT_LT(RelativeError(Factor(hessian, 32, 1e-9).Solve(rows).mm(hessian), rows), 1e-2);
}

TEST(Factor, DampsMoreUntilASingularHessianFactors) {
  at::manual_seed(0);
  // One token over and over, with a dead input.
  const at::Tensor token = at::randn({kInputs});
  token[5].zero_();
  const Factor factor(token.outer(token).mul(1000), 0, 1e-12);
  EXPECT_GT(factor.damping(), 1e-12);
  EXPECT_TRUE(factor.feedback().isfinite().all().item<bool>());
  EXPECT_TRUE(Factor(token.outer(token).mul(0), 0, 0.01).feedback().equal(at::eye(kInputs)));
}

}  // namespace
}  // namespace quarry
