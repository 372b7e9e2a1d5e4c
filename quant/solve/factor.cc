#include "quant/solve/factor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/quantized_matrix.h"

namespace quarry {
namespace {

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
  const OneThread one_thread;
  const auto [lower, failure] = at::linalg_cholesky_ex(matrix);
  return failure.item<int>() == 0 ? lower : at::Tensor();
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
  const int64_t size = hessian.size(0);
  // These matrices can take gigabytes, so the result's place first holds what is factored.
  feedback_ = hessian.new_empty(hessian.sizes());
  const Matrix own = View(feedback_);
  at::Tensor lower;
  for (;; damping_ *= 10) {
    const int64_t* from = backward.const_data_ptr<int64_t>();
    ParallelRows(size, size, [&, sums = View(hessian)](int64_t i) {
      std::fill_n(own.Row(i), i, 0.0F);
      for (int64_t j = i; j < size; ++j) {
        own.Row(i)[j] = sums.Row(std::max(from[i], from[j]))[std::min(from[i], from[j])];
      }
    });
    feedback_.diagonal().add_(strength.mul(0.01).add(typical), damping_);
    lower = Cholesky(feedback_.t());
    if (lower.defined()) break;
  }
  importance_ = lower.diagonal().square().flip(0);
  const at::Tensor upper = lower.t().contiguous();
  ParallelRows(size, size, [&, rows = View(upper)](int64_t i) {
    const float* from = rows.Row(size - 1 - i);
    for (int64_t j = 0; j < size; ++j) own.Row(i)[j] = from[size - 1 - j] / from[size - 1 - i];
  });
}

at::Tensor Factor::Solve(const at::Tensor& rows) const {
  // In `order_`, the Hessian is feedbackᵀ * diag(importance) * feedback.
  at::Tensor result = rows.new_empty(rows.sizes());
  const auto parts = rows.split(256);
  const auto results = result.split(256);
  ParallelFor(std::ssize(parts), [&](int64_t i) {
    const auto divide = [](const at::Tensor& x, const at::Tensor& triangle, bool upper) {
      return at::linalg_solve_triangular(triangle, x, upper, /*left=*/false,
                                         /*unitriangular=*/true);
    };
    const at::Tensor half = divide(parts[i].index_select(1, order_), feedback_, false);
    results[i].index_copy_(1, order_, divide(half.div_(importance_), feedback_.t(), true));
  });
  return result;
}

}  // namespace quarry
