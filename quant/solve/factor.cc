#include "quant/solve/factor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/gather.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "model/cpu/parallel.h"
#include "quant/quantized_matrix.h"

namespace quarry {
namespace {

constexpr int64_t kBand = 256;

// LAPACK's sums depend on its number of threads.
class OneThread {
 public:
  OneThread() { at::set_num_threads(1); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread() { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
};

// Undefined if the matrix cannot be factored.
at::Tensor Cholesky(const at::Tensor& matrix) {
  std::optional<OneThread> one_thread;
  if (matrix.is_cpu() && at::get_num_threads() > 1) one_thread.emplace();
  const auto [lower, failure] = at::linalg_cholesky_ex(matrix);
  return failure.item<int>() == 0 ? lower : at::Tensor();
}

void Mirror(const at::Tensor& matrix) {
  for (int64_t first = 0; first < matrix.size(0); first += kBand) {
    const at::Tensor rows = matrix.slice(0, first, first + kBand);
    const at::Tensor corner = rows.slice(1, first, first + kBand);
    corner.copy_(corner.tril().add(corner.tril(-1).t()));
    matrix.slice(0, 0, first)
        .slice(1, first, first + kBand)
        .copy_(rows.slice(1, 0, first).t().contiguous());
  }
}

at::Tensor Falling(const at::Tensor& values) {
  return values.argsort(/*stable=*/true, -1, /*descending=*/true);
}

at::Tensor Order(const at::Tensor& strength, int64_t group_size) {
  if (group_size == 0) return Falling(strength);
  const at::Tensor grouped = InGroups(strength, group_size);
  const at::Tensor groups = Falling(grouped.amax(1));
  const at::Tensor order =
      Falling(grouped).index_select(0, groups).add(groups.unsqueeze(1), group_size);
  return order.masked_select(order.lt(strength.numel()));
}

}  // namespace

Factor::Factor(const at::Tensor& hessian, int64_t group_size, double damping)
    : order_(Order(hessian.diagonal().contiguous(), group_size)), damping_(damping) {
  const at::Tensor backward = order_.flip(0);
  const at::Tensor strength = hessian.diagonal().index_select(0, backward);
  TORCH_CHECK(strength.isfinite().all().item<bool>(), "a layer's inputs are not finite");
  // By the median, because a few inputs can be thousands of times as strong as the rest. The other
  // terms cover inputs that are mostly or wholly dead.
  const at::Tensor typical = strength.median().add(strength.mean(), 1e-4).add(1e-20);
  Mirror(hessian);
  // These matrices can take gigabytes, so no more than two others exist at a time.
  at::Tensor lower;
  for (;; damping_ *= 10) {
    const at::Tensor ordered = hessian.new_empty(hessian.sizes());
    for (int64_t first = 0; first < hessian.size(0); first += kBand) {
      at::Tensor band = ordered.slice(0, first, first + kBand);
      at::gather_out(band, hessian.index_select(0, backward.slice(0, first, first + kBand)), 1,
                     backward.expand_as(band));
    }
    ordered.diagonal().add_(strength.mul(0.01).add(typical), damping_);
    lower = Cholesky(ordered.t());
    if (lower.defined()) break;
  }
  const at::Tensor roots = lower.diagonal().flip(0);
  importance_ = roots.square();
  feedback_ = lower.t().flip({0, 1}).contiguous().div_(roots.unsqueeze(1));
}

Factor Factor::OnHost() const {
  Factor copy = *this;
  for (at::Tensor* own : {&copy.order_, &copy.feedback_, &copy.importance_}) *own = own->cpu();
  return copy;
}

at::Tensor Factor::Solve(const at::Tensor& rows) const {
  // In `order_`, the Hessian is feedbackᵀ * diag(importance) * feedback.
  const auto divide = [](const at::Tensor& x, const at::Tensor& triangle, bool upper) {
    return at::linalg_solve_triangular(triangle, x, upper, /*left=*/false, /*unitriangular=*/true);
  };
  const auto solve = [&, back = order_.argsort()](const at::Tensor& part) {
    const at::Tensor half = divide(part.index_select(1, order_), feedback_, false);
    return divide(half.div_(importance_), feedback_.t(), true).index_select(1, back);
  };
  if (!rows.is_cpu()) return solve(rows);
  at::Tensor result = rows.new_empty(rows.sizes());
  const auto parts = rows.split(kBand);
  const auto results = result.split(kBand);
  ParallelFor(std::ssize(parts), [&](int64_t i) { results[i].copy_(solve(parts[i])); });
  return result;
}

}  // namespace quarry
