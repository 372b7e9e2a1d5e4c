#include "quant/solve/hessian.h"

#include <format>

namespace quarry {
namespace {

// Empty unless the Hessian is plainly singular.
std::string WhySingular(const at::Tensor& hessian, int64_t tokens) {
  const int64_t inputs = hessian.size(0);
  if (tokens < inputs) return std::format("it has {} inputs but saw {} tokens", inputs, tokens);
  const at::Tensor own = hessian.diagonal().cpu().to(at::kDouble);
  const at::Tensor shared = hessian.diagonal(-1).cpu().to(at::kDouble);
  const auto dead = own.eq(0).sum().item<int64_t>();
  const auto twins =
      shared.square().gt(own.slice(0, 1).mul(own.slice(0, 0, -1)).mul(0.999)).sum().item<int64_t>();
  if (dead > 0) return std::format("{} of its inputs were always zero", dead);
  return 2 * twins > inputs ? "its input was the same for nearly every token" : "";
}

// The fewer the tokens for each input, the more of the sums is chance, which the solution must not
// follow.
double Damping(const at::Tensor& hessian, int64_t tokens) {
  return std::max(0.01, 16 * static_cast<double>(hessian.size(0)) / static_cast<double>(tokens));
}

}  // namespace

Factor DampedFactor(const at::Tensor& hessian, int64_t tokens, int64_t group_size) {
  return {hessian, group_size, Damping(hessian, tokens)};
}

Factor FactorFor(const std::string& layer, const at::Tensor& hessian, int64_t tokens,
                 int64_t group_size, Monitor& monitor) {
  Factor factor = DampedFactor(hessian, tokens, group_size);
  std::string why = WhySingular(hessian, tokens);
  if (why.empty() && factor.damping() > Damping(hessian, tokens))
    why = "it could not be factored at first";
  if (!why.empty()) {
    monitor.Note(std::format("the Hessian of {} is singular, and was damped by {:.3g}: {}", layer,
                             factor.damping(), why));
  }
  return factor;
}

}  // namespace quarry
