#include "model/ends.h"

#include <ATen/ops/cat.h>

#include "model/tensor_io.h"

namespace quarry {

at::Tensor Embed(const Architecture& architecture, const StoredTensor& embedding,
                 const at::Tensor& ids) {
  const at::Tensor rows = ids.to(at::kLong).contiguous();
  return TensorParts({embedding})
      .Gather(std::span(rows.const_data_ptr<int64_t>(), rows.numel()))
      .to(at::kFloat)
      .mul_(architecture.embedding_gain)
      .unflatten(0, ids.sizes());
}

at::Tensor RmsNorm::operator()(const at::Tensor& x) const {
  return ops_->Norm(x.to(ops_->device()).to(at::kFloat).flatten(0, 1).contiguous(), weight_,
                    epsilon_);
}

at::Tensor Logits(const Architecture& architecture, const at::Tensor& normed,
                  const at::Tensor& head_rows, const Ops& ops) {
  return CapLogits(architecture, ops.Linear(normed.to(ops.device()), head_rows.to(ops.device())));
}

at::Tensor CapLogits(const Architecture& architecture, const at::Tensor& product) {
  const float cap = architecture.logit_cap;
  return cap > 0 ? product.div_(cap).tanh_().mul_(cap) : product;
}

MtpInput::MtpInput(const Architecture& architecture, StoredTensor embedding,
                   const TensorLoader& load, const Ops& ops)
    : ops_(&ops),
      architecture_(architecture),
      embedding_(std::move(embedding)),
      final_norm_(architecture, load, architecture.final_norm(), ops),
      hidden_norm_(architecture, load, kMtpHiddenNorm, ops),
      embedding_norm_(architecture, load, kMtpEmbeddingNorm, ops),
      join_(load(kMtpJoin).to(ops.device()).to(at::kFloat)) {}

at::Tensor MtpInput::operator()(const at::Tensor& ids, const at::Tensor& hidden) const {
  const at::Tensor next = embedding_norm_(Embed(architecture_, embedding_, ids.roll(-1, 1)));
  const at::Tensor own = hidden_norm_(final_norm_(hidden).view(hidden.sizes()));
  return ops_->Linear(at::cat({next, own}, 1), join_).view(hidden.sizes());
}

}  // namespace quarry
