// The CUDA backend on the CPU, with stand-ins for the two operations that libtorch has only there.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include "quant/cuda/cuda_backend.h"
#include "tests/unit/test_device.h"

namespace quarry {
namespace {

// Boxed, as its arguments differ between versions.
void FlashAttention(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const auto argument = [&](const char* name) {
    return stack->at(operation.schema().argumentIndexWithName(name).value_or(-1));
  };
  const auto by_head = [&](const char* name) {
    return argument(name).toTensor().transpose(1, 2).to(at::kFloat);
  };
  const at::Tensor queries = by_head("query");
  const int64_t tokens = queries.size(2);
  at::Tensor seen = queries.new_ones({tokens, tokens}, at::kBool);
  if (argument("is_causal").toBool()) seen.tril_();
  seen.triu_(-argument("window_size_left").toOptional<int64_t>().value_or(tokens));
  const at::Tensor attended = at::scaled_dot_product_attention(
      queries, by_head("key"), by_head("value"), seen, 0, false, {}, /*enable_gqa=*/true);
  stack->assign(operation.schema().returns().size(), at::Tensor());
  stack->front() = attended.transpose(1, 2).to(at::kBFloat16).contiguous();
}

at::Tensor WideProduct(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  return a.to(type).mm(b.to(type));
}

}  // namespace

const Backend& Device() {
  static torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU,
                                __FILE__, __LINE__);
  static const std::unique_ptr<Backend> kBackend = [] {
    library.impl("_flash_attention_forward",
                 torch::CppFunction::makeFromBoxedFunction<FlashAttention>());
    library.impl("mm.dtype", WideProduct);
    return MakeCudaBackend(at::kCPU);
  }();
  return *kBackend;
}

}  // namespace quarry
