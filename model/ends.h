#pragma once

#include "model/ops.h"
#include "model/safetensors.h"
#include "model/weights.h"

namespace quarry {

// What lies before the first block and after the last. Each takes tensors on any device, and gives
// them on that of its `ops`, whose activations must be fp32.

// From [samples, tokens] ids to fp32 [samples, tokens, width], both on the CPU.
at::Tensor Embed(const Architecture& architecture, const StoredTensor& embedding,
                 const at::Tensor& ids);

// One of the model's norms, by name.
class RmsNorm {
 public:
  RmsNorm(const Architecture& architecture, const TensorLoader& load, const std::string& name,
          const Ops& ops = CpuOps())
      : ops_(&ops),
        weight_(LoadNorm(architecture, load, name).to(ops.device())),
        epsilon_(architecture.norm_epsilon) {}

  // From [samples, tokens, width], in any float type, to one fp32 row for each token.
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  const Ops* ops_;
  at::Tensor weight_;
  float epsilon_;
};

// For the tokens whose rows of the head these are.
at::Tensor Logits(const Architecture& architecture, const at::Tensor& normed,
                  const at::Tensor& head_rows, const Ops& ops = CpuOps());

// The same from the product of the two, which it overwrites.
at::Tensor CapLogits(const Architecture& architecture, const at::Tensor& product);

// Makes what enters the MTP block.
class MtpInput {
 public:
  MtpInput(const Architecture& architecture, StoredTensor embedding, const TensorLoader& load,
           const Ops& ops = CpuOps());

  // From samples, and what leaves the last main block for them. Each position takes in the next
  // token; the last has none, and takes the first.
  at::Tensor operator()(const at::Tensor& ids, const at::Tensor& hidden) const;

 private:
  const Ops* ops_;
  Architecture architecture_;
  StoredTensor embedding_;
  RmsNorm final_norm_;
  RmsNorm hidden_norm_;
  RmsNorm embedding_norm_;
  at::Tensor join_;
};

}  // namespace quarry
